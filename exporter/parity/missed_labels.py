"""Classifies why a labeled object was not detected."""

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Ints
from exporter.core.candidates import filter_rows
from exporter.core.nms import Thresholds
from exporter.evaluation.matching import MATCH_IOU, compute_class_iou, match_greedily
from exporter.model.trained import Checkpoint
from exporter.parity.case import Case
from exporter.parity.image_result import ImageResult

MISS_REASONS = (
    "only PyTorch detects it, through a lost detection, a threshold flip or a moved box",
    "NMS suppressed it",
    "no anchor was assignable",
    "its slots collided",
    "PyTorch scored it low too",
)
LOST, SUPPRESSED, UNASSIGNED, COLLIDED, LOW_SCORE = range(len(MISS_REASONS))


def find_detected_labels(result: ImageResult, case: Case, thresholds: Thresholds) -> NDArray[np.bool_]:
    """Return, for each label, whether one-to-one matching assigns it a detection."""
    deployed_mask, class_ids = result.get_deployed_mask(thresholds), case.sample.labels[:, 0].astype(np.int64)
    label_indices, _ = match_greedily(
        compute_class_iou(
            case.boxes,
            class_ids,
            result.relaxed_detections.xyxy[deployed_mask],
            result.relaxed_detections.class_id[deployed_mask],
        )
    )
    return np.isin(np.arange(len(class_ids)), label_indices)


def classify_misses(
    rows: Floats, result: ImageResult, case: Case, checkpoint: Checkpoint, thresholds: Thresholds
) -> Ints:
    """Return, for each label, the reason that holds if the export does not detect it. `rows` are PyTorch's."""
    head, class_ids = checkpoint.head, case.sample.labels[:, 0].astype(np.int64)
    candidates = filter_rows(rows, head.output_spec, thresholds.conf_thres)
    has_candidate = (compute_class_iou(case.boxes, class_ids, candidates.xyxy, candidates.class_id) >= MATCH_IOU).any(
        axis=1
    )
    causes = {LOST: find_detected_labels(result, case, thresholds), SUPPRESSED: has_candidate}
    if counts := head.family.count_assigned_rows(case, head, checkpoint.loss):
        assigned_counts, shared_counts = counts
        causes |= {UNASSIGNED: assigned_counts == 0, COLLIDED: shared_counts == assigned_counts}
    return np.select(list(causes.values()), list(causes), LOW_SCORE)
