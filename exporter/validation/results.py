"""The requirements and the results of a validation, as plain data."""

from dataclasses import dataclass, field

from exporter.core.boxes import Size
from exporter.data.images import PathLike
from exporter.errors import InputError
from exporter.reports.stages import Stage, Status

Scores = dict[str, float]
"""Fractions by name: "mAP50" and "mAP50-95", or a classifier's "Top-1" and "Top-5"."""


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What every model must meet. The values are points, from 0 to 100, of mAP50-95 or of top-1 accuracy."""

    baseline: PathLike | None = None
    """A model, or an earlier val.json."""
    max_map_drop: float = 0.2
    max_class_drop: float = 5
    min_map: float | None = None
    min_class_map: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "baseline" and value is not None and not 0 <= value <= 100:
                raise InputError(f"{name} must be from 0 to 100 points, got {value}")
            if name.startswith("min_") and 0 < (value or 0) < 1:  # nearly any model would pass
                raise InputError(f"{name} is in points from 0 to 100, got {value}. Did you mean {100 * value:g}?")


@dataclass(frozen=True)
class ClassResult:
    """Of one class that has labels, or of all of them."""

    name: str
    images: int
    instances: int
    precision: float
    """At `ModelResult.confidence`, as is `recall`."""
    recall: float
    scores: Scores
    best_f1: float
    best_confidence: float


@dataclass(frozen=True)
class Difference:
    """The change of the primary score from that of `reference`, with its paired 95% interval."""

    reference: str
    change: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.change:+.2f} ({100 * self.low:+.2f} to {100 * self.high:+.2f})"


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    model: str
    backend: str
    model_precision: str | None
    """None if it is unknown."""
    is_simulated: bool
    """Whether an FP16 or INT8 model ran in place of its engine."""
    file_size: int | None
    imgsz: Size
    confidence: float
    """The threshold of `precision` and `recall`: the one with the best mean F1, or 0 for a classifier."""
    overall: ClassResult
    classes: list[ClassResult]
    box_scores: Scores | None
    """Set if the other scores are by masks, keypoints or rotated boxes."""
    scores_by_size: dict[str, Scores]
    """Of boxes, for each object size that has labels."""
    confusion: list[tuple[str | None, str | None, int]]
    """The labeled class, the predicted class and a count. None is the background."""
    latency_seconds: float | None = None
    images_per_second: float | None = None
    difference: Difference | None = None


@dataclass(frozen=True, kw_only=True)
class ValidationReport:
    metric: str
    """The name of the primary score, such as "Mask mAP50-95"."""
    models: list[ModelResult]
    """A baseline that is a model comes first."""
    stages: list[Stage]
    """The checks of the `Requirements`."""
    provenance: dict[str, str]
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """One message for each image that could not be read."""

    @property
    def status(self) -> Status:
        statuses = {stage.status for stage in self.stages}
        if self.failures or "failed" in statuses:
            return "failed"
        return "inconclusive" if "inconclusive" in statuses else "passed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def headline(self) -> str:
        if names := "; ".join(stage.name for stage in self.stages if stage.status == self.status != "passed"):
            return f"{self.status.upper()}: {names}"
        if self.failures:
            return f"FAILED: {len(self.failures)} images could not be read"
        return "PASSED" if self.stages else "MEASURED: no requirement was given"
