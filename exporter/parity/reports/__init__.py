"""The report formats of a verdict."""
