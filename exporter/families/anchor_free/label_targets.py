"""The gate's labels on the canvas, in the form that an anchor-free head predicts."""

from dataclasses import dataclass

import numpy as np

from exporter.core.boxes import Floats, Ints, to_centers
from exporter.core.keypoints import get_default_sigmas
from exporter.core.rotated_boxes import fit_rotated_boxes, rotate_points
from exporter.families.anchor_free.head import AnchorFreeHead
from exporter.parity.case import Case


@dataclass(frozen=True, eq=False)
class LabelTargets:
    class_ids: Ints
    boxes: Floats
    """Rows of cx, cy, w, h in pixels, then the angle if the head has one."""
    keypoints: Floats | None = None
    """For a pose head: [labels, keypoints, 3], with x and y in pixels, and 1 if the keypoint is labeled."""
    sigmas: Floats | None = None


def make_label_targets(case: Case, head: AnchorFreeHead) -> LabelTargets:
    """A label without a polygon has an angle of 0, and one without keypoints has none labeled."""
    sample, letterbox = case.sample, case.letterbox
    class_ids, boxes = sample.labels[:, 0].astype(np.int64), to_centers(case.boxes)
    if head.task_name == "obb":
        if (polygons := sample.get_polygons(letterbox.source)) is None:
            return LabelTargets(class_ids, np.pad(boxes, ((0, 0), (0, 1))))
        return LabelTargets(class_ids, fit_rotated_boxes(map(letterbox.to_canvas_points, polygons)))
    if head.task_name != "pose":
        return LabelTargets(class_ids, boxes)
    keypoint_count = head.extra_count // head.keypoint_dimension
    if not sample.keypoints:
        return LabelTargets(
            class_ids, boxes, np.zeros((len(boxes), keypoint_count, 3), np.float32), get_default_sigmas(keypoint_count)
        )
    keypoints = np.array([label.points for label in sample.keypoints], np.float32)
    keypoints[..., :2] = letterbox.to_canvas_points(keypoints[..., :2] * np.array(letterbox.source[::-1], np.float32))
    return LabelTargets(class_ids, boxes, keypoints, sample.keypoints[0].sigmas)


def measure_distances(boxes: Floats, points: Floats) -> Floats:
    """Return the distances from `points` to the sides of `boxes`, along the boxes' own axes if they have angles."""
    offsets, half_sizes = boxes[:, :2] - points, boxes[:, 2:4] / 2
    offsets = rotate_points(offsets, -boxes[:, 4]) if boxes.shape[1] > 4 else offsets
    return np.hstack([half_sizes - offsets, half_sizes + offsets])
