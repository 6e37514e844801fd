"""YOLOv5: anchor-based detection and segmentation, and classification."""
