"""yolo-val: the accuracy of models on labeled images, and their comparison with a baseline."""

from exporter.validation.job import validate_models
from exporter.validation.results import Requirements, ValidationReport

__all__ = ["Requirements", "ValidationReport", "validate_models"]
