"""From a checkpoint to a verified ONNX file and a TensorRT engine."""

from exporter.core.output_spec import Nms
from exporter.engine.options import EngineOptions
from exporter.export.int8.options import Int8
from exporter.export.job import ExportReport, export

__all__ = ["EngineOptions", "ExportReport", "Int8", "Nms", "export"]
