"""Graph passes that make inference faster without changing its results."""
