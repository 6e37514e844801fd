"""What the reports of yolo-parity and yolo-val share."""
