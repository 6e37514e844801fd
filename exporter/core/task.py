"""The interface of a task: what a model predicts, and how that is postprocessed, stored, drawn and measured."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Image, Size
from exporter.core.detections import Detections
from exporter.core.drawing_style import DrawingStyle
from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Drift
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput, OutputSpec

if TYPE_CHECKING:
    from exporter.data.dataset import Dataset
    from exporter.data.labels import Sample
    from exporter.evaluation.metrics import Matches
    from exporter.parity.gate import Gate

GetName = Callable[[int], str]
"""Returns the name of a class id."""


class Task(ABC):
    name: str
    """Its key in `TASKS`."""
    summary_suffix: str
    """Follows "80 classes" in a summary."""
    default_size: int
    """The input size of a model that records none."""
    stage_names: tuple[str, str, str]
    """Of preprocessing, the network and postprocessing, in timings."""
    record_keys: tuple[str, ...] = ()
    """The keys that it adds to a detection's JSON record."""
    map_name = "Box"
    """What `match_labels` compares."""
    fitness_term_count = 1
    """How many metrics training adds up in a checkpoint's fitness."""

    @abstractmethod
    def check_thresholds(self, thresholds: Thresholds, model: object) -> None:
        """Raise `InputError` if `thresholds` do not apply to this task. `model` is for the message."""

    @abstractmethod
    def postprocess_output(
        self,
        output: ImageOutput,
        spec: OutputSpec,
        letterbox: Letterbox,
        thresholds: Thresholds,
        *,
        multi_label: bool = False,
    ) -> Detections:
        """Return one image's predictions, with boxes in input pixels. `multi_label` is as in `filter_rows`."""

    @abstractmethod
    def restore_detections(self, detections: Detections, letterbox: Letterbox) -> Detections:
        """Convert the result of `postprocess_output` to source pixels."""

    @abstractmethod
    def get_objects(self, detections: Detections) -> Detections:
        """Return the predictions that count as found objects in a summary or an INT8 budget."""

    @abstractmethod
    def make_record(self, detections: Detections, get_name: GetName) -> dict[str, Any]:
        """Return the task's entries of an image's JSON record."""

    @abstractmethod
    def format_labels(self, detections: Detections, size: Size, get_name: GetName, save_conf: bool) -> str:
        """Return the label file of an image of `size`."""

    @abstractmethod
    def draw_detections(self, image: Image, detections: Detections, get_name: GetName, style: DrawingStyle) -> None:
        """Draw on `image` in place."""

    @abstractmethod
    def format_drift(self, drift: Drift, limits: Drift) -> str: ...

    @abstractmethod
    def load_dataset(self, data: Path, split: str, names: Sequence[str], spec: OutputSpec) -> Dataset:
        """Load a split with the labels that this task needs. `names` and `spec` are the model's.

        For a task with boxes, empty `names` stand for the dataset's own.
        """

    def match_labels(self, sample: Sample, size: Size, detections: Detections) -> Matches | None:
        """Match `detections`, in pixels of an image of `size`, to its labels by the task's own similarity.

        Return None if that is the IoU of boxes, or if `sample` lacks the labels that it needs.
        """
        return None

    def make_coco_fields(self, detections: Detections) -> list[dict[str, Any]]:
        """Return the fields that the task adds to each detection in a COCO results file."""
        return [{}] * len(detections)

    def measure_agreement(self, expected: Detections, actual: Detections) -> Floats:
        """Compare what the task adds to paired boxes. Return [pairs, 2]: how much agrees, and out of how much."""
        return np.ones((len(expected), 2), np.float32)

    def describe_served_tensors(self, spec: OutputSpec) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Return the Triton type and shape of each tensor that the task adds to a served detection, by name."""
        return {}

    def encode_served_tensors(self, detections: Detections) -> list[NDArray[Any]]:
        """Return those tensors, with a row for each of `detections`."""
        return []

    def decode_served_tensors(self, detections: Detections, tensors: Sequence[NDArray[Any]], size: Size) -> Detections:
        """The inverse of `encode_served_tensors`, for the boxes `detections` of an image of `size`."""
        return detections

    @abstractmethod
    def get_gate_type(self) -> type[Gate]:
        """Return the parity gate for a model that exposes its raw outputs. This imports PyTorch."""
