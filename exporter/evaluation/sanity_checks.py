"""Sanity checks that distinguish a broken model from one that only rounds differently.

Rounding can move a single row far, or flip a detection at a threshold. A fault moves most of them.
"""

import numpy as np

from exporter.core.boxes import Floats, Ints
from exporter.core.detections import Detections
from exporter.core.manifest import Manifest
from exporter.core.output_spec import CENTER_COLUMNS, SCORE_COLUMNS, SIZE_COLUMNS
from exporter.evaluation.drift import LIMITS, get_center_units, get_row_strides
from exporter.evaluation.known_answer import (
    find_class_mismatch,
    gather_answer_rows,
    get_answer_limits,
    measure_answer_drift,
)
from exporter.evaluation.logits import to_logits
from exporter.evaluation.matching import compute_class_iou

_LABELS = ("centre error (cells)", "size error (log ratio)", "score error")
_MAX_MEDIAN_ERRORS = np.array([0.04, 0.15, 0.06])
"""Of trained models, FP16 moves the median row by a fiftieth of these, and a blank or wrong input by more than them."""
_MAX_LOGIT_ERROR = 0.1
_TF32_OVER_FP32 = 2**13
_MARGIN = 6
_UNVERIFIED_FACTOR = 4
"""Another tool's file may be quantised, and nothing says how far that moves it."""
_CONFIDENCE_MARGIN, _MIN_IOU = 0.2, 0.3
_TOP_DETECTION_COUNT = 8


def find_output_mismatch(rows: Floats, manifest: Manifest) -> str | None:
    """Describe any gross error in `rows`, the first output for the probe input, or return None."""
    answer, shape = manifest.known_answer, manifest.head.get_output_shapes(manifest.imgsz)[0]
    if rows.shape != shape:
        return f"its output is {list(rows.shape)}, not {list(shape)}"
    if not np.isfinite(rows).all():
        return "its output holds NaN or infinity"
    if not manifest.outputs.has_boxes:
        drift = measure_answer_drift(rows, answer, manifest.head, manifest.imgsz).raw_ratio
        limit = max(_MAX_LOGIT_ERROR, _MARGIN * manifest.verification.drift.raw_ratio if manifest.verification else 0)
        return f"relative logit error {drift:.3g}, limit {limit:.3g}" if drift > limit else None
    strides = get_row_strides(manifest.head, manifest.imgsz)
    actual, expected = gather_answer_rows(rows, answer, manifest.outputs), np.array(answer.values, np.float32)
    error = np.abs(actual - expected)
    errors = (
        (error[:, CENTER_COLUMNS] / get_center_units(expected, strides[list(answer.rows)], manifest.outputs)).mean(
            axis=1
        ),
        np.abs(np.log((np.abs(actual[:, SIZE_COLUMNS]) + 1) / (np.abs(expected[:, SIZE_COLUMNS]) + 1))).max(axis=1),
        error[:, SCORE_COLUMNS].max(axis=1),
    )
    metrics = zip(_LABELS, np.median(errors, axis=1), _MAX_MEDIAN_ERRORS * _get_tolerance_factor(manifest), strict=True)
    problems = [f"median {label} {value:.3g}, limit {limit:.3g}" for label, value, limit in metrics if value > limit]
    logit_error = measure_answer_drift(rows, answer, manifest.head, manifest.imgsz).objectness_logit
    logit_limit = get_gross_logit_limit(manifest)
    if logit_error > logit_limit:
        problems.append(f"objectness logit error {logit_error:.3g}, limit {logit_limit:.3g}")
    if class_mismatch := find_class_mismatch(rows, manifest, logit_limit):
        problems.append(class_mismatch)
    return "; ".join(problems) or None


def get_gross_logit_limit(manifest: Manifest) -> float:
    return max(LIMITS["int8"].objectness_logit, get_answer_limits(manifest).objectness_logit)


def find_detection_mismatch(actual: Detections, expected: Detections, conf_thres: float, max_det: int) -> str | None:
    """Describe a gross error in `actual`, or return None if most confident detections have a match."""
    for source, target, fault in ((expected, actual, "are missing"), (actual, expected, "should not be there")):
        indices = find_confident_indices(source, target.confidence[-1] if len(target) >= max_det else conf_thres)
        if 2 * (unmatched_count := _count_unmatched(source, indices, target)) > len(indices):
            return f"{unmatched_count} of {len(indices)} confident detections {fault}"
    return None


def find_top_k_mismatch(actual: Detections, expected: Detections, logit_limit: float) -> str | None:
    """Describe a gross error in the first detections of a top-k selection, or return None.

    No threshold applies, so this needs no object in the image: low scores are compared as logits, rank by rank.
    """
    count = min(_TOP_DETECTION_COUNT, len(expected))
    if len(actual) < count:
        return f"it has {len(actual)} detections, and at least {count} are expected"
    errors = np.abs(to_logits(actual.confidence[:count]) - to_logits(expected.confidence[:count]))
    if count and not errors.mean() <= logit_limit:
        return f"logit error of the best scores {errors.mean():.3g}, limit {logit_limit:.3g}"
    # Rounding reorders scores that are close, so only a detection well above the last expected one must be among them.
    last_logit = to_logits(expected.confidence[-1:]).max(initial=-np.inf)
    indices = np.flatnonzero(to_logits(actual.confidence[:count]) > last_logit + 2 * logit_limit)
    if 2 * (unmatched_count := _count_unmatched(actual, indices, expected)) > len(indices):
        return f"{unmatched_count} of the best {len(indices)} detections should not be there"
    return None


def _count_unmatched(source: Detections, indices: Ints, target: Detections) -> int:
    overlap = compute_class_iou(source.xyxy[indices], source.class_id[indices], target.xyxy, target.class_id)
    return int((overlap.max(axis=1, initial=0) < _MIN_IOU).sum())


def find_confident_indices(detections: Detections, min_confidence: float) -> Ints:
    """Return the indices of the detections that rounding cannot take below `min_confidence`."""
    return np.flatnonzero(detections.confidence > min_confidence + _CONFIDENCE_MARGIN)


def _get_tolerance_factor(manifest: Manifest) -> float:
    """Return a factor above 1 for a model that had a large drift at export, such as a quantized or untrained one."""
    if manifest.verification is None:
        return _UNVERIFIED_FACTOR
    factor = _TF32_OVER_FP32 if manifest.precision == "fp32" else _MARGIN
    return max(1.0, factor * manifest.verification.drift.mean_centre_cells / float(_MAX_MEDIAN_ERRORS[0]))
