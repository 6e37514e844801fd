"""The versions that a manifest records."""

import onnx
import onnxruntime

from exporter import __version__


def get_library_versions() -> dict[str, str]:
    return {"yolo-export": __version__, "onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
