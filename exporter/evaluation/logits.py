"""Comparing scores as logits. Where a network detects nothing, every score is near zero and hides any error."""

import numpy as np

from exporter.core.boxes import Floats

MIN_SCORE, _MAX_SCORE = 1e-5, 1 - 1e-3
"""Beyond these, ONNX Runtime's sigmoid or an FP16 output no longer determines the logit."""
_TOP_ROW_COUNT = 8


def to_logits(scores: Floats) -> Floats:
    """Invert the sigmoid, after clipping `scores` to the range in which that is accurate."""
    clipped = scores.clip(MIN_SCORE, _MAX_SCORE)
    return np.asarray(np.log(clipped / (1 - clipped)))


def measure_logit_errors(actual: Floats, expected: Floats) -> Floats:
    """Return each column's mean logit error. The arguments are one level's scores: [..., columns].

    Each column is measured on the rows where it is highest on either side, without those that are saturated on both.
    """
    actual, expected = (side.reshape(-1, side.shape[-1]) for side in (actual, expected))
    highest = np.maximum(actual, expected)
    rows = np.argpartition(-highest, min(_TOP_ROW_COUNT, len(highest)) - 1, axis=0)[:_TOP_ROW_COUNT]
    logits = [to_logits(np.take_along_axis(side, rows, axis=0)) for side in (actual, expected)]
    row_counts = (np.take_along_axis(highest, rows, axis=0) > MIN_SCORE).sum(axis=0)
    return np.asarray(np.abs(logits[0] - logits[1]).sum(axis=0) / np.maximum(row_counts, 1), np.float32)
