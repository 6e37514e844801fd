"""Target assignment, the loss, and the trainer."""
