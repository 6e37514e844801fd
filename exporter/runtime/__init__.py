"""Run a model on images. torch is imported only for a .pt file."""

from exporter.core.detections import Detections
from exporter.core.masks import Mask
from exporter.runtime.detector import Detector, Result
from exporter.runtime.job import RunReport, run
from exporter.runtime.timing import Benchmark, benchmark
from exporter.runtime.tracking import track_objects

__all__ = ["Benchmark", "Detections", "Detector", "Mask", "Result", "RunReport", "benchmark", "run", "track_objects"]
