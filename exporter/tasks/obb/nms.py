"""Suppression of rotated boxes.

It is not greedy: a box is dropped if its ProbIoU with any earlier candidate of its class is above `iou_thres`, whether
or not that candidate is dropped too. The first `max_det` remaining boxes are the result.
"""

import math

import numpy as np

from exporter.core.boxes import Floats, Ints
from exporter.core.nms import Thresholds
from exporter.core.rotated_boxes import compute_probiou

_BLOCK_SIZE = 256


def suppress_rotated_boxes(xywhr: Floats, groups: Ints, thresholds: Thresholds) -> Ints:
    """Return the indices that are kept of `xywhr`, which is sorted by descending confidence.

    The Bhattacharyya distance is at least |d|^2 / (8 * the largest variance of the mean covariance), so ProbIoU is
    computed only for pairs whose centers are close enough.
    """
    max_distance = -math.log(max(1 - (1 - thresholds.iou_thres) ** 2, 1e-9))
    squared_radii = 1.01 * max_distance * np.square(xywhr[:, 2:4]).max(axis=1, initial=0) / 3 + 1e-3
    x, y = np.ascontiguousarray(xywhr[:, :2].T)
    is_selected = np.zeros(len(xywhr), bool)
    for start in range(0, len(xywhr), _BLOCK_SIZE):
        block, earlier = slice(start, start + _BLOCK_SIZE), slice(start + _BLOCK_SIZE)
        squared_distances = np.square(x[block, None] - x[earlier]) + np.square(y[block, None] - y[earlier])
        rows, others = np.nonzero(squared_distances <= squared_radii[block, None] + squared_radii[earlier])
        rows += start
        competes = (others < rows) & (groups[others] == groups[rows])
        rows, others = rows[competes], others[competes]
        is_selected[block] = True
        is_selected[rows[compute_probiou(xywhr[rows], xywhr[others]) > thresholds.iou_thres]] = False
        if is_selected.sum() >= thresholds.max_det:
            break
    return np.flatnonzero(is_selected)[: thresholds.max_det]
