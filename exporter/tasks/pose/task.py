"""The pose task: keypoints for each box."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Image, Ints, Size, to_centers
from exporter.core.candidates import Candidates
from exporter.core.detections import Detections
from exporter.core.drawing_style import DrawingStyle
from exporter.core.error_text import format_with_limit
from exporter.core.keypoints import BOX_AREA_FRACTION, compute_oks, get_default_sigmas
from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Drift
from exporter.core.output_spec import SIZE_COLUMNS, ImageOutput, OutputSpec
from exporter.core.task import GetName
from exporter.tasks.detect.task import Detect
from exporter.tasks.pose.drawing import draw_keypoints

if TYPE_CHECKING:
    from exporter.data.labels import Sample
    from exporter.evaluation.metrics import Matches
    from exporter.parity.gate import Gate

_RECORD_DECIMALS = (3, 3, 6)


class Pose(Detect):
    """The extra columns are each keypoint's x, y and, optionally, score."""

    name = "pose"
    summary_suffix = " with keypoints"
    fitness_term_count = 2
    map_name = "Keypoint"
    record_keys = ("keypoints",)

    def gather_detections(
        self, selected: Candidates, output: ImageOutput, spec: OutputSpec, letterbox: Letterbox
    ) -> Detections:
        assert output.extra_columns is not None and spec.keypoint_shape
        keypoints = output.extra_columns[selected.row_index].reshape(-1, *spec.keypoint_shape)
        return replace(selected.to_detections(), keypoints=keypoints)

    def restore_detections(self, detections: Detections, letterbox: Letterbox) -> Detections:
        keypoints = get_keypoints(detections).copy()
        keypoints[..., :2] = letterbox.clip_points(letterbox.to_source_points(keypoints[..., :2]))
        return replace(super().restore_detections(detections, letterbox), keypoints=keypoints)

    def make_record(self, detections: Detections, get_name: GetName) -> dict[str, Any]:
        record = super().make_record(detections, get_name)
        for entry, keypoints in zip(record["detections"], get_keypoints(detections).tolist(), strict=True):
            entry["keypoints"] = [list(map(round, keypoint, _RECORD_DECIMALS)) for keypoint in keypoints]
        return record

    def get_label_values(self, detections: Detections, extent: Ints) -> list[NDArray[Any]]:
        keypoints = get_keypoints(detections)
        pairs = zip(
            super().get_label_values(detections, extent), keypoints / [*extent, 1][: keypoints.shape[2]], strict=True
        )
        return [np.append(box, points) for box, points in pairs]

    def draw_detections(self, image: Image, detections: Detections, get_name: GetName, style: DrawingStyle) -> None:
        super().draw_detections(image, detections, get_name, style)
        draw_keypoints(image, get_keypoints(detections), style.get_line_width(image))

    def format_drift(self, drift: Drift, limits: Drift) -> str:
        error = format_with_limit(drift.raw_ratio, limits.raw_ratio, "%", 100)
        return f"{super().format_drift(drift, limits)}; keypoints, relative to the box, {error}"

    def get_label_options(self, spec: OutputSpec) -> dict[str, Any]:
        return {"keypoint_shape": spec.keypoint_shape}

    def match_labels(self, sample: "Sample", size: Size, detections: Detections) -> "Matches | None":
        from exporter.tasks.pose.metrics import match_keypoints

        if len(sample.keypoints) != len(sample.labels):
            return None
        return match_keypoints(sample, size, detections, get_keypoints(detections))

    def make_coco_fields(self, detections: Detections) -> list[dict[str, Any]]:
        keypoints = get_keypoints(detections)
        triples = np.pad(keypoints, ((0, 0), (0, 0), (0, 3 - keypoints.shape[2])), constant_values=1)
        return [{"keypoints": points.ravel().tolist()} for points in triples]

    def measure_agreement(self, expected: Detections, actual: Detections) -> Floats:
        """Take the OKS, with the scores of `expected` as the weights."""
        keypoints = get_keypoints(expected)
        weights = keypoints[..., 2] if keypoints.shape[2] == 3 else np.ones_like(keypoints[..., 0])
        areas = BOX_AREA_FRACTION * to_centers(expected.xyxy)[:, SIZE_COLUMNS].clip(min=1).prod(axis=1)
        oks = compute_oks(
            (get_keypoints(actual) - keypoints)[..., :2], weights, areas, get_default_sigmas(keypoints.shape[1])
        )
        return np.column_stack([oks, np.ones_like(oks)])

    def describe_served_tensors(self, spec: OutputSpec) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {"det_keypoints": ("FP32", spec.keypoint_shape or ())}

    def encode_served_tensors(self, detections: Detections) -> list[NDArray[Any]]:
        return [get_keypoints(detections)]

    def decode_served_tensors(self, detections: Detections, tensors: Sequence[NDArray[Any]], size: Size) -> Detections:
        return replace(detections, keypoints=tensors[0])

    def get_gate_type(self) -> type["Gate"]:
        from exporter.tasks.pose.gate import PoseGate

        return PoseGate


def get_keypoints(detections: Detections) -> Floats:
    assert detections.keypoints is not None
    return detections.keypoints
