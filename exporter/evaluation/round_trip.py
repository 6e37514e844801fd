"""What the target round trips of all families share: training targets are encoded, then decoded by a graph."""

import numpy as np

from exporter.core.boxes import Ints
from exporter.errors import CheckError
from exporter.evaluation.tolerances import ROUND_TRIP_PIXELS

SCORE_TOLERANCE = 1e-3
MAX_LABELS_PER_SLOT = 16
"""A decode treats each output row by itself, so a row is tested with this many labels at most."""


def count_earlier_duplicates(rows: Ints) -> Ints:
    """Return, for each entry of `rows`, the number of earlier entries with the same value."""
    order = np.argsort(rows, kind="stable")
    occurrences = np.empty_like(rows)
    occurrences[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return occurrences


def check_round_trip_errors(errors: tuple[float, float] | None) -> float:
    """Take the worst box error in pixels and the worst score error, and return the former.

    Raises `CheckError` if either exceeds its tolerance, or if `errors` is None because the decode could not be run.
    """
    if errors is None:
        raise CheckError("the graph's decode cannot be run on the training targets. Nothing was written")
    box_error, score_error = errors
    if not (box_error <= ROUND_TRIP_PIXELS and score_error <= SCORE_TOLERANCE):
        raise CheckError(
            "the graph's decode does not return the training targets to their labels: "
            f"box error={box_error:.3g} px, tolerance={ROUND_TRIP_PIXELS}; "
            f"score error={score_error:.3g}, tolerance={SCORE_TOLERANCE}. Nothing was written"
        )
    return box_error
