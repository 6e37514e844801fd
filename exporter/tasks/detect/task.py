"""The detection task: boxes after NMS."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Image, Ints, Size, to_centers
from exporter.core.candidates import Candidates
from exporter.core.detections import Detections
from exporter.core.drawing_style import DrawingStyle
from exporter.core.error_text import format_with_limit
from exporter.core.letterbox import DEFAULT_SIZE, Letterbox
from exporter.core.manifest import Drift
from exporter.core.nms import Thresholds, select_candidates
from exporter.core.output_spec import ImageOutput, OutputSpec
from exporter.core.task import GetName, Task
from exporter.errors import InputError
from exporter.tasks.drawing import draw_boxes

if TYPE_CHECKING:
    from exporter.data.dataset import Dataset
    from exporter.parity.gate import Gate


class Detect(Task):
    """A task that adds data to each box extends this one."""

    name = "detect"
    summary_suffix = ""
    default_size = DEFAULT_SIZE
    stage_names = ("letterbox", "network", "NMS")

    def check_thresholds(self, thresholds: Thresholds, model: object) -> None:
        """Every threshold applies."""

    def postprocess_output(
        self,
        output: ImageOutput,
        spec: OutputSpec,
        letterbox: Letterbox,
        thresholds: Thresholds,
        *,
        multi_label: bool = False,
    ) -> Detections:
        selected = select_candidates(output.rows, spec, thresholds, multi_label=multi_label)
        return self.gather_detections(selected, output, spec, letterbox)

    def gather_detections(
        self, selected: Candidates, output: ImageOutput, spec: OutputSpec, letterbox: Letterbox
    ) -> Detections:
        """Combine the candidates that NMS kept with the rest of `output`."""
        return selected.to_detections()

    def restore_detections(self, detections: Detections, letterbox: Letterbox) -> Detections:
        return replace(detections, xyxy=letterbox.to_source(detections.xyxy))

    def get_objects(self, detections: Detections) -> Detections:
        return detections

    def make_record(self, detections: Detections, get_name: GetName) -> dict[str, Any]:
        entries = [
            {
                "xyxy": [round(value, 3) for value in box],
                "confidence": round(confidence, 6),
                "class_id": class_id,
                "name": get_name(class_id),
            }
            for box, confidence, class_id in detections
        ]
        if detections.track_id is not None:
            for entry, track_id in zip(entries, detections.track_id.tolist(), strict=True):
                entry["track_id"] = track_id
        return {"detections": entries}

    def format_labels(self, detections: Detections, size: Size, get_name: GetName, save_conf: bool) -> str:
        lines, rows = [], self.get_label_values(detections, np.array(size[::-1]))
        for index, (row, (_, confidence, class_id)) in enumerate(zip(rows, detections, strict=True)):
            values = row.ravel().tolist()
            if save_conf:
                values.append(confidence)
            suffix = "" if detections.track_id is None else f" {detections.track_id[index]}"
            lines.append(f"{class_id}{' %.6f' * len(values) % tuple(values)}{suffix}\n")
        return "".join(lines)

    def get_label_values(self, detections: Detections, extent: Ints) -> list[NDArray[Any]]:
        """Return each detection's values in a label file. `extent` is the image's width and height."""
        return list(to_centers(detections.xyxy).reshape(-1, 2, 2) / extent)

    def draw_detections(self, image: Image, detections: Detections, get_name: GetName, style: DrawingStyle) -> None:
        draw_boxes(image, detections, get_name, style)

    def format_drift(self, drift: Drift, limits: Drift) -> str:
        center = format_with_limit(drift.centre_cells, limits.centre_cells, " cells")
        size = format_with_limit(drift.size_ratio, limits.size_ratio, "%", 100)
        return f"Worst row: centre {center}, size {size}, score {format_with_limit(drift.score, limits.score)}"

    def load_dataset(self, data: Path, split: str, names: Sequence[str], spec: OutputSpec) -> "Dataset":
        from exporter.data.dataset import load_dataset

        if data.is_dir():
            raise InputError(f"{data} is a directory. Give its data.yaml, or --source for images without labels")
        return load_dataset(data, split, names=names or None, **self.get_label_options(spec))

    def get_label_options(self, spec: OutputSpec) -> dict[str, Any]:
        """Return the arguments of `load_dataset` that keep the labels which the task needs."""
        return {}

    def get_gate_type(self) -> type["Gate"]:
        from exporter.parity.gate import Gate

        return Gate
