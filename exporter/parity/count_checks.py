"""Limits on the fraction of detections, or of a classifier's top-1 classes, that differ from the reference."""

import math

from exporter.evaluation.sampling_error import estimate_required_images
from exporter.reports.stages import Check

_MAX_STANDARD_DEVIATIONS = 3


def compute_max_count(fraction: float, total: int) -> float:
    """Return the largest count that sampling error explains: `fraction` of `total` plus three standard deviations."""
    return (
        fraction
        if fraction == math.inf
        else math.ceil(fraction * total + _MAX_STANDARD_DEVIATIONS * math.sqrt(fraction * total))
    )


def check_count(
    name: str, count: int, total: int, fraction: float, image_count: int, *, tie_count: int = 0, is_loss: bool = True
) -> Check:
    """Fail above `compute_max_count`, pass within `fraction` of `total`, and be inconclusive in between.

    `tie_count` of the `count` differences are ties that rounding can decide either way. They count only towards a
    failure. With `is_loss`, losing all of `total` is never sampling error.
    """
    max_count = compute_max_count(fraction, total)
    if is_loss and fraction < 1:
        max_count = min(max_count, max(0, total - 1))
    if count > max_count or fraction == math.inf:
        return Check(name, count, max_count)
    count, limit = count - tie_count, fraction * total
    margin = _MAX_STANDARD_DEVIATIONS * math.sqrt(limit) + 1  # 1 for the rounding up in compute_max_count
    return Check(name, count, limit, estimate_required_images(count, count - margin, limit, image_count))
