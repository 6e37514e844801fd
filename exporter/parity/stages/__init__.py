"""One stage of the gate per file."""
