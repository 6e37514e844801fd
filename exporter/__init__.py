"""Verified ONNX and TensorRT export, and fast inference, for YOLOv5."""

import os

__version__ = "0.1.0"

# Both runtimes send telemetry unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

MAX_PIXELS = 2**28
"""Per picture or frame. OpenCV checks a file's header against it, and reads the setting when it is imported."""
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))
