"""The layout of each task's outputs."""

from dataclasses import replace
from typing import Literal

from exporter.core.output_spec import ANGLE, KEYPOINTS, MASK_COEFFICIENTS, Nms, OutputSpec

TaskName = Literal["detect", "segment", "pose", "obb", "classify"]

DETECTION_SPEC = OutputSpec(
    axis_order="columns_first",
    score_rule="class",
    center_source="side_distances",
    default_thresholds=Nms(iou_thres=0.7, max_det=300),
)


def make_output_spec(task: TaskName, extra_count: int = 0, keypoint_dimension: int = 0) -> OutputSpec:
    """Return the layout of the ordinary branch. `extra_count` is the number of values after the class scores."""
    match task:
        case "detect":
            return DETECTION_SPEC
        case "segment":
            return replace(
                DETECTION_SPEC,
                names=("output0", "output1"),
                extra_columns={MASK_COEFFICIENTS: extra_count},
                mask_rule="crop_upsampled_logits",
            )
        case "pose":
            shape = extra_count // keypoint_dimension, keypoint_dimension
            return replace(DETECTION_SPEC, extra_columns={KEYPOINTS: extra_count}, keypoint_shape=shape)
        case "obb":
            return replace(DETECTION_SPEC, extra_columns={ANGLE: 1}, suppression="matrix")
        case "classify":
            return OutputSpec(box_format=None, score_rule="probability")
