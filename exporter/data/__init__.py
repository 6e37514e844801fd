"""Reading images, videos, live streams and datasets."""
