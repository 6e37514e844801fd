"""The oriented-box task: an angle for each box."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Image, Ints, Size
from exporter.core.candidates import Candidates
from exporter.core.detections import Detections
from exporter.core.drawing_style import DrawingStyle
from exporter.core.error_text import format_with_limit
from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Drift
from exporter.core.nms import Thresholds, get_nms_groups, select_candidates
from exporter.core.output_spec import BOX_COLUMNS, ImageOutput, OutputSpec
from exporter.core.rotated_boxes import compute_probiou, fit_rotated_boxes, to_enclosing_boxes, to_polygons
from exporter.core.task import GetName
from exporter.tasks.detect.task import Detect
from exporter.tasks.drawing import draw_boxes
from exporter.tasks.obb.nms import suppress_rotated_boxes

if TYPE_CHECKING:
    from exporter.data.labels import Sample
    from exporter.evaluation.metrics import Matches
    from exporter.parity.gate import Gate

_RECORD_DECIMALS = (3, 3, 3, 3, 6)


class OrientedBoxes(Detect):
    """The extra column is the angle."""

    name = "obb"
    summary_suffix = " with oriented boxes"
    map_name = "ProbIoU"
    record_keys = ("xywhr",)

    def postprocess_output(
        self,
        output: ImageOutput,
        spec: OutputSpec,
        letterbox: Letterbox,
        thresholds: Thresholds,
        *,
        multi_label: bool = False,
    ) -> Detections:
        def gather_boxes(candidates: Candidates) -> Floats:
            assert output.extra_columns is not None
            return np.hstack(
                [output.rows[candidates.row_index, BOX_COLUMNS], output.extra_columns[candidates.row_index]]
            )

        def suppress_candidates(candidates: Candidates, thresholds: Thresholds) -> Ints:
            return suppress_rotated_boxes(gather_boxes(candidates), get_nms_groups(candidates, thresholds), thresholds)

        selected = select_candidates(
            output.rows, spec, thresholds, multi_label=multi_label, suppress=suppress_candidates
        )
        xywhr = gather_boxes(selected)
        return replace(selected.to_detections(), xyxy=to_enclosing_boxes(xywhr), xywhr=xywhr)

    def restore_detections(self, detections: Detections, letterbox: Letterbox) -> Detections:
        """The rotated box is not clipped."""
        xywhr = get_xywhr(detections)
        xywhr = np.hstack(
            [letterbox.to_source_points(xywhr[:, :2]), xywhr[:, 2:4] / np.float32(letterbox.gain), xywhr[:, 4:]]
        )
        return replace(super().restore_detections(detections, letterbox), xywhr=xywhr)

    def make_record(self, detections: Detections, get_name: GetName) -> dict[str, Any]:
        record = super().make_record(detections, get_name)
        for entry, box in zip(record["detections"], get_xywhr(detections).tolist(), strict=True):
            entry["xywhr"] = list(map(round, box, _RECORD_DECIMALS))
        return record

    def get_label_values(self, detections: Detections, extent: Ints) -> list[NDArray[Any]]:
        return list(to_polygons(get_xywhr(detections)) / extent)

    def draw_detections(self, image: Image, detections: Detections, get_name: GetName, style: DrawingStyle) -> None:
        draw_boxes(image, detections, get_name, style, to_polygons(get_xywhr(detections)))

    def format_drift(self, drift: Drift, limits: Drift) -> str:
        angle = format_with_limit(drift.raw_ratio, limits.raw_ratio, " degrees", 180)
        return f"{super().format_drift(drift, limits)}; angle {angle}"

    def get_label_options(self, spec: OutputSpec) -> dict[str, Any]:
        return {"outlines": True, "quadrilaterals": True}

    def match_labels(self, sample: "Sample", size: Size, detections: Detections) -> "Matches | None":
        """Match by ProbIoU. A crowd has no rotated box, and matches nothing."""
        from exporter.evaluation.metrics import match_by_similarity

        if (polygons := sample.get_polygons(size)) is None:
            return None
        similarity = compute_probiou(get_xywhr(detections)[:, None], fit_rotated_boxes(polygons))
        return match_by_similarity(sample, detections, np.pad(similarity, ((0, 0), (0, len(sample.crowds)))))

    def make_coco_fields(self, detections: Detections) -> list[dict[str, Any]]:
        return [{"rbox": box} for box in get_xywhr(detections).tolist()]

    def measure_agreement(self, expected: Detections, actual: Detections) -> Floats:
        probiou = compute_probiou(get_xywhr(expected), get_xywhr(actual))
        return np.column_stack([probiou, np.ones_like(probiou)])

    def describe_served_tensors(self, spec: OutputSpec) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {"det_xywhr": ("FP32", (5,))}

    def encode_served_tensors(self, detections: Detections) -> list[NDArray[Any]]:
        return [get_xywhr(detections)]

    def decode_served_tensors(self, detections: Detections, tensors: Sequence[NDArray[Any]], size: Size) -> Detections:
        return replace(detections, xywhr=tensors[0])

    def get_gate_type(self) -> type["Gate"]:
        from exporter.tasks.obb.gate import OrientedBoxGate

        return OrientedBoxGate


def get_xywhr(detections: Detections) -> Floats:
    assert detections.xywhr is not None
    return detections.xywhr
