"""The classification task: the five most probable classes of an image's central square."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from exporter.core.boxes import Image, Size
from exporter.core.detections import Detections
from exporter.core.drawing_style import DrawingStyle
from exporter.core.error_text import format_with_limit
from exporter.core.input_spec import get_central_square
from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Drift
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput, OutputSpec
from exporter.core.task import GetName, Task
from exporter.errors import InputError
from exporter.tasks.drawing import draw_classes

if TYPE_CHECKING:
    from exporter.data.dataset import Dataset
    from exporter.parity.gate import Gate

TOP_K = 5


class Classify(Task):
    name = "classify"
    summary_suffix = " for whole images"
    default_size = 224
    stage_names = ("crop", "network", "top 5")

    def check_thresholds(self, thresholds: Thresholds, model: object) -> None:
        if thresholds != Thresholds():
            raise InputError(f"{model} is a classifier, and takes none of the options for filtering detections")

    def postprocess_output(
        self,
        output: ImageOutput,
        spec: OutputSpec,
        letterbox: Letterbox,
        thresholds: Thresholds,
        *,
        multi_label: bool = False,
    ) -> Detections:
        """Give each class the whole input as its box."""
        class_ids = np.argsort(-output.rows, kind="stable")[:TOP_K]
        boxes = np.array([(0, 0, *letterbox.canvas[::-1])] * len(class_ids), np.float32)
        return Detections(boxes, spec.to_probabilities(output.rows)[class_ids], class_ids)

    def restore_detections(self, detections: Detections, letterbox: Letterbox) -> Detections:
        boxes = np.array([get_central_square(letterbox.source)] * len(detections), np.float32)
        return replace(detections, xyxy=boxes)

    def get_objects(self, detections: Detections) -> Detections:
        return detections.keep_first(1)

    def make_record(self, detections: Detections, get_name: GetName) -> dict[str, Any]:
        entries = [
            {"confidence": round(confidence, 6), "class_id": class_id, "name": get_name(class_id)}
            for _, confidence, class_id in detections
        ]
        return {"top5": entries}

    def format_labels(self, detections: Detections, size: Size, get_name: GetName, save_conf: bool) -> str:
        return "".join(f"{confidence:.2f} {get_name(class_id)}\n" for _, confidence, class_id in detections)

    def draw_detections(self, image: Image, detections: Detections, get_name: GetName, style: DrawingStyle) -> None:
        draw_classes(image, detections, get_name, style)

    def format_drift(self, drift: Drift, limits: Drift) -> str:
        logits = format_with_limit(drift.raw_ratio, limits.raw_ratio, "%", 100)
        return f"Worst image: logits {logits}, score {format_with_limit(drift.score, limits.score)}"

    def load_dataset(self, data: Path, split: str, names: Sequence[str], spec: OutputSpec) -> "Dataset":
        from exporter.data.class_directories import load_class_directories

        return load_class_directories(data, split, names)

    def get_gate_type(self) -> type["Gate"]:
        from exporter.tasks.classify.gate import ClassificationGate

        return ClassificationGate
