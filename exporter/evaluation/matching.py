"""Matching two sets of boxes one to one."""

import numpy as np

from exporter.core.boxes import Floats, Ints, compute_iou
from exporter.core.detections import Detections

MATCH_IOU = 0.5
_MARGIN = np.array([-0.5, -0.5, 0.5, 0.5], np.float32)
"""Boxes are enlarged by one pixel, so that two identical boxes of zero width still overlap."""


def compute_class_iou(first: Floats, first_classes: Ints, second: Floats, second_classes: Ints) -> Floats:
    """Return the IoU of every pair of boxes, and 0 for pairs of different classes."""
    iou: Floats = compute_iou(first + _MARGIN, second + _MARGIN) * (first_classes[:, None] == second_classes)
    return iou


def match_greedily(overlap: Floats) -> tuple[Ints, Ints]:
    """Return the indices of matched rows and columns, matching by descending `overlap` down to `MATCH_IOU`."""
    rows, columns = np.nonzero(overlap >= MATCH_IOU)
    order = np.argsort(-overlap[rows, columns], kind="stable")
    pairs: dict[int, int] = {}
    matched_columns = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in pairs and column not in matched_columns:
            pairs[row] = column
            matched_columns.add(column)
    return np.array(list(pairs), np.int64), np.array(list(pairs.values()), np.int64)


def pair_detections(first: Detections, second: Detections) -> tuple[Detections, Detections]:
    """Return the detections of each side whose boxes match, in corresponding order.

    Clipping to the image can make boxes identical, so a similar confidence counts as well as the overlap.
    """
    iou = compute_class_iou(first.xyxy, first.class_id, second.xyxy, second.class_id)
    similarity = iou + 1 - np.abs(first.confidence[:, None] - second.confidence)
    first_indices, second_indices = match_greedily(np.where(iou >= MATCH_IOU, similarity, 0))
    return first.keep_indices(first_indices), second.keep_indices(second_indices)
