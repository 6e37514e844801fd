"""The error of an output against its reference, and the tolerances for it."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace

import numpy as np

from exporter.core.boxes import Floats, Size
from exporter.core.head import Head
from exporter.core.manifest import Drift, Manifest, Precision
from exporter.core.output_spec import ANGLE, CENTER_COLUMNS, SCORE_COLUMNS, SIZE_COLUMNS, ImageOutput, OutputSpec
from exporter.errors import CheckError
from exporter.evaluation.logits import measure_logit_errors

LIMITS: dict[Precision, Drift] = {
    "fp32": Drift(
        centre_cells=1e-3,
        mean_centre_cells=1e-4,
        size_ratio=1e-3,
        score=1e-3,
        raw_ratio=1e-3,
        objectness_logit=0.05,
        class_logit=0.05,
    ),
    "fp16": Drift(
        centre_cells=0.15,
        mean_centre_cells=0.005,
        size_ratio=0.15,
        score=0.06,
        raw_ratio=0.06,
        objectness_logit=0.3,
        class_logit=0.3,
    ),
    "int8": Drift(
        centre_cells=np.inf,
        mean_centre_cells=0.005,
        size_ratio=np.inf,
        score=np.inf,
        raw_ratio=0.06,
        objectness_logit=2.5,
        class_logit=np.inf,
    ),
}
"""INT8 can move any one row a long way, so only means count, and `widen_limits` adds what it does to the network."""
_CELLS_PER_ANCHOR = 4
"""About the median side of YOLOv5's default anchors."""
_MIN_OBJECT_PIXELS = 32
"""A smaller box is usually background, and its keypoints lie outside it."""
_ROUNDING_MARGIN = 4
_MAX_LOGIT_MARGIN = 1.5
"""The most that is added to a known `Drift.objectness_logit`: a multiple of INT8's would admit any error."""
_LABELS = (
    "worst centre error (cells)",
    "mean centre error (cells)",
    "worst relative size error",
    "worst score error",
    "worst relative logit, mask, keypoint or angle error",
    "objectness logit error",
    "class logit error",
)


def get_row_strides(head: Head, size: Size) -> Floats:
    return np.repeat(np.array(head.strides, np.float32), head.count_level_rows(size))


def get_center_units(rows: Floats, strides: Floats, spec: OutputSpec) -> Floats:
    """Return the length in pixels that counts as one cell of center error, for each of `rows`.

    An offset stays near its cell. A center between two predicted sides has their error, which grows with the box. Its
    unit is at least the fraction of the box that one cell is of a typical anchor, so that a limit bounds the same IoU.
    """
    if spec.center_source == "cell_offset":
        return strides[:, None]
    return np.asarray(np.maximum(strides[:, None], rows[..., SIZE_COLUMNS] / np.float32(_CELLS_PER_ANCHOR)))


def measure_drift(actual: Floats, expected: Floats, strides: Floats, spec: OutputSpec) -> Drift:
    """Compare rows of boxes and scores. A size error is relative to the size, or to the stride if that is larger."""
    if actual.shape != expected.shape:
        raise CheckError(f"the output has shape {list(actual.shape)} where {list(expected.shape)} is expected")
    error = np.abs(actual - expected)
    center_error = error[..., CENTER_COLUMNS] / get_center_units(expected, strides, spec)
    size_error = error[..., SIZE_COLUMNS] / np.maximum(expected[..., SIZE_COLUMNS], strides[:, None])
    logit_errors = np.max(
        [
            _measure_score_logits(actual[..., strides == stride, :], expected[..., strides == stride, :], spec)
            for stride in np.unique(strides)
        ],
        axis=0,
    )
    return Drift(
        float(center_error.max()),
        float(center_error.mean()),
        float(size_error.max()),
        float(error[..., SCORE_COLUMNS].max()),
        objectness_logit=float(logit_errors[0]),
        class_logit=float(logit_errors[1]),
    )


def _measure_score_logits(actual: Floats, expected: Floats, spec: OutputSpec) -> tuple[float, float]:
    """Return the logit errors of the confidence bound and of the worst class, for the rows of one level."""
    bounds = (spec.get_confidence_bound(rows)[..., None] for rows in (actual, expected))
    class_scores = map(spec.get_class_scores, (actual, expected))
    return measure_logit_errors(*bounds)[0], measure_logit_errors(*class_scores).max()


def measure_outputs(actual: Sequence[Floats], expected: Sequence[Floats], head: Head, size: Size) -> Drift:
    """Compare all of one image's outputs."""
    shapes = [[list(output.shape) for output in side] for side in (actual, expected)]
    if shapes[0] != shapes[1]:
        raise CheckError(f"the output has shape {str(shapes[0])[1:-1]} where {str(shapes[1])[1:-1]} is expected")
    spec = head.output_spec
    first, second = spec.read_image_output(actual, size), spec.read_image_output(expected, size)
    if not spec.has_boxes:
        score_error = float(np.abs(spec.to_probabilities(first.rows) - spec.to_probabilities(second.rows)).max())
        return Drift(0, 0, 0, score_error, measure_raw_error(spec.to_logits(first.rows), spec.to_logits(second.rows)))
    drift = measure_drift(first.rows, second.rows, get_row_strides(head, size), spec)
    return replace(drift, raw_ratio=measure_extra_outputs(first, second, spec))


def measure_extra_outputs(actual: ImageOutput, expected: ImageOutput, spec: OutputSpec) -> float:
    """Return the worst relative error of the extra columns and the feature map, or 0 if there are neither."""
    errors, whole_map = [0.0], (slice(None), slice(None))
    if actual.extra_columns is not None and expected.extra_columns is not None:
        errors.append(measure_extra_columns(actual.extra_columns, expected.extra_columns, expected.rows, spec))
    if actual.feature_map and expected.feature_map:
        errors.append(
            measure_raw_error(actual.feature_map.read_window(whole_map), expected.feature_map.read_window(whole_map))
        )
    return float(np.max(errors))


def measure_extra_columns(actual: Floats, expected: Floats, rows: Floats, spec: OutputSpec) -> float:
    """Return the worst error: of a keypoint relative to the larger side of its row's box, and of an angle to pi."""
    if spec.keypoint_shape:
        error = np.abs(actual - expected).reshape(len(actual), *spec.keypoint_shape)
        error[..., :2] /= rows[:, SIZE_COLUMNS].max(axis=1).clip(min=_MIN_OBJECT_PIXELS)[:, None, None]
        return float(error.max())
    if ANGLE in spec.extra_columns:
        return float(np.abs(actual - expected).max() / np.pi)
    return measure_raw_error(actual, expected)


def measure_raw_error(actual: Floats, expected: Floats) -> float:
    """Return the maximum error of unbounded values, relative to the largest of them or to 1."""
    return float(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))


def merge_drifts(drifts: Iterable[Drift]) -> Drift:
    return Drift(*np.max([astuple(drift) for drift in drifts], axis=0).tolist())


def widen_limits(limits: Drift, rounding: Drift) -> Drift:
    """Return `limits`, widened for a network whose measured rounding error is `rounding`."""
    allowed = merge_drifts([limits, Drift(*(_ROUNDING_MARGIN * value for value in astuple(rounding)))])
    max_logit = max(limits.objectness_logit, rounding.objectness_logit + _MAX_LOGIT_MARGIN)
    return replace(allowed, objectness_logit=min(allowed.objectness_logit, max_logit))


def get_engine_limits(manifest: Manifest) -> Drift:
    """Return the tolerances between an engine and its reference."""
    limits = LIMITS[manifest.precision]
    return widen_limits(limits, manifest.verification.drift) if manifest.verification else limits


def find_tolerance_violations(drift: Drift, limits: Drift) -> str | None:
    """Describe the metrics that exceed their limit, or return None. NaN exceeds every limit."""
    metrics = zip(_LABELS, astuple(drift), astuple(limits), strict=True)
    violations = [f"{label} {value:.3g}, limit {limit:.3g}" for label, value, limit in metrics if not value <= limit]
    return "; ".join(violations) or None
