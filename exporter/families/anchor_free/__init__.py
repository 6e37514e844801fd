"""The anchor-free families: YOLOv3u, v5u, v6, v8, v9, v10, 11, 12 and 26."""
