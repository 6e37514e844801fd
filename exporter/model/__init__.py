"""PyTorch networks, and checkpoint loading and saving."""
