"""The gate's result as plain data, from which every report is generated."""

from dataclasses import dataclass, field

from exporter.reports.stages import Stage, Status

CONTRACT, TENSORS, ROUND_TRIP, LOSS, DETECTIONS, MAP = STAGES = (
    "Contract",
    "Tensors",
    "Target round trip",
    "Training loss",
    "Detections",
    "mAP",
)
TOP_1, ACCURACY = "Top-1 agreement", "Accuracy"
"""The third and fourth stages of a classifier, which has four."""
_ROOT_CAUSE_ORDER = (CONTRACT, ROUND_TRIP, TENSORS, DETECTIONS, TOP_1, LOSS, MAP, ACCURACY)
"""A wrong decode also fails the tensor stage, and wrong tensors fail all later stages."""
NO_LABELS_MESSAGE, SHAPE_MISMATCH_MESSAGE = "It needs labels: give --data", "The shapes do not agree"
"""Why a stage was not run."""
SOURCE_MISMATCH_CHECK = "source checkpoint mismatches"
"""The name of the contract's check of `Manifest.checkpoint`."""
MAX_LISTED_LABELS = 1000
"""The maximum number of labels that a table lists per cause. All are counted."""


@dataclass(frozen=True)
class Verdict:
    weights: str
    model: str
    runtime: str
    """A description of the runtime that executed the model."""
    precision: str
    images: int
    stages: list[Stage]
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """One message for each image that could not be read."""
    provenance: dict[str, str] = field(default_factory=dict)
    """What a reviewer needs to identify the run, by title."""

    def __getitem__(self, name: str) -> Stage:
        return {stage.name: stage for stage in self.stages}[name]

    @property
    def culprit(self) -> str | None:
        """The stage that caused the failure. A tensor mismatch takes precedence over a source checkpoint mismatch."""
        failed = [stage.name for stage in self.stages if stage.status == "failed"]
        if TENSORS in failed and {check.name for check in self[CONTRACT].checks if check.failed} == {
            SOURCE_MISMATCH_CHECK
        }:
            failed.remove(CONTRACT)
        return min(failed, key=_ROOT_CAUSE_ORDER.index, default=None)

    @property
    def required_images(self) -> int | None:
        """The image count that would decide every inconclusive check."""
        return max((check.required_images or 0 for stage in self.stages for check in stage.checks), default=0) or None

    @property
    def status(self) -> Status:
        """A run that compared no output has not passed."""
        if self.culprit or self.failures:
            return "failed"
        compared = any(stage.status == "passed" for stage in self.stages if stage.name not in (CONTRACT, ROUND_TRIP))
        return "passed" if compared and all(stage.status != "inconclusive" for stage in self.stages) else "inconclusive"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def headline(self) -> str:
        if self.culprit:
            return f"FAILED at stage {self.stages.index(self[self.culprit]) + 1}: {self.culprit}"
        if self.failures:
            return f"FAILED: {len(self.failures)} images could not be read"
        if self.required_images:
            names = ", ".join(stage.name for stage in self.stages if stage.status == "inconclusive")
            return (
                f"INCONCLUSIVE ({names}): the loss on {self.images:,} images exceeds its limit, but could be sampling "
                f"error. About {self.required_images:,} images are needed"
            )
        if not self.passed:
            return "INCONCLUSIVE: no scores were compared. Give images that contain objects, with --source or --data"
        skipped = [stage.name for stage in self.stages if stage.status == "not run"]
        return "PASSED" + (f"; not run: {', '.join(skipped)}" if skipped else "")
