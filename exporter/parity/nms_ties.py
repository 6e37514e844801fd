"""Detects ties: differences between two sets of detections where rounding changes NMS or the best class."""

import numpy as np

from exporter.core.detections import Detections
from exporter.core.nms import Thresholds
from exporter.evaluation.matching import compute_class_iou
from exporter.parity.image_result import THRESHOLD_MARGIN

_SAME_BOX_IOU = 0.9
_MAX_ERROR_RATIO = 0.25
"""A candidate is the box that the export kept if it leaves at most this fraction of the IoU error."""


def find_kept_candidate(
    actual: Detections, index: int, candidates: Detections, iou_error: float
) -> tuple[float, float] | None:
    """Return the IoU and score errors of detection `index` against the reference's own box for its row.

    `iou_error` is against the box that the reference's NMS kept. Return None unless one that it suppressed fits better.
    """
    (overlap,) = compute_class_iou(
        actual.xyxy[index, None], actual.class_id[index, None], candidates.xyxy, candidates.class_id
    )
    score_errors = np.abs(candidates.confidence - actual.confidence[index])
    errors = np.where(score_errors <= THRESHOLD_MARGIN, 1 - overlap, np.inf)
    if not errors.min(initial=np.inf) < _MAX_ERROR_RATIO * iou_error:
        return None
    return float(errors.min()), float(score_errors[errors.argmin()])


def is_tie(detections: Detections, index: int, other: Detections, thresholds: Thresholds) -> bool:
    """Return whether `other` has a box that could suppress unmatched detection `index`, or equals it but for class."""
    no_classes = np.zeros(len(other), np.int64)
    (overlap,) = compute_class_iou(detections.xyxy[index, None], np.zeros(1, np.int64), other.xyxy, no_classes)
    competes = (other.class_id == detections.class_id[index]) | thresholds.agnostic_nms
    min_overlap = np.where(competes, thresholds.iou_thres - THRESHOLD_MARGIN, _SAME_BOX_IOU)
    is_stronger = other.confidence >= detections.confidence[index] - THRESHOLD_MARGIN
    return bool(((overlap > np.maximum(min_overlap, 0)) & is_stronger).any())
