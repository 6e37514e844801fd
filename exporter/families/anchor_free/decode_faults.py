"""Naming a decode's fault. A cause is reported only if it reproduces the graph's output."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations

import numpy as np

from exporter.core.boxes import Floats, to_corners
from exporter.core.output_spec import BOX_COLUMNS, SCORE_COLUMNS, SIZE_COLUMNS
from exporter.evaluation.round_trip import SCORE_TOLERANCE
from exporter.families.anchor_free.head import SIDE_COUNT, convert_to_boxes

_SIDE_NAMES = ("left", "top", "right", "bottom")
_MATCH_PIXELS = 0.05


def diagnose_level(
    actual: Floats,
    expected: Floats,
    distances: Floats,
    centers: Floats,
    angles: Floats | None,
    stride: int,
    bin_count: int,
    pixel_limit: float,
) -> list[str]:
    """Return the faults of one level, whose cells at `centers` were given `distances`. Each follows "the decode"."""
    faults, boxes = [], actual[:, BOX_COLUMNS]
    if not np.allclose(boxes, expected[:, BOX_COLUMNS], 0, pixel_limit):
        causes = _iterate_box_faults(boxes, distances, centers, angles, stride, bin_count)
        matches = (cause for cause, faulty_boxes in causes if np.allclose(boxes, faulty_boxes, 0, _MATCH_PIXELS))
        faults.append(next(matches, "gives wrong boxes"))
    scores, expected_scores = actual[:, SCORE_COLUMNS], expected[:, SCORE_COLUMNS]
    if not np.allclose(scores, expected_scores, 0, SCORE_TOLERANCE):
        is_permuted = np.allclose(np.sort(scores), np.sort(expected_scores), 0, SCORE_TOLERANCE)
        faults.append("puts the columns of scores in another order" if is_permuted else "gives wrong scores")
    return faults


def _iterate_box_faults(
    boxes: Floats, distances: Floats, centers: Floats, angles: Floats | None, stride: int, bin_count: int
) -> Iterator[tuple[str, Floats]]:
    """Yield each known fault, and the boxes that it would give."""
    to_boxes = partial(convert_to_boxes, angles=angles)
    grid_boxes = to_boxes(distances, centers)
    yield (
        "omits the half-cell offset of the cell centres",
        to_boxes(distances, centers - np.float32(0.5)) * stride,
    )
    yield "has its grid transposed", to_boxes(distances, centers[:, ::-1]) * stride
    yield "gives corners (x1, y1, x2, y2), not centres and sizes", to_corners(grid_boxes) * stride
    if bin_count > 1:
        yield "reads the bins in reversed order", to_boxes(bin_count - 1 - distances, centers) * stride
    for order in permutations(range(SIDE_COUNT)):
        sides = ", ".join(_SIDE_NAMES[index] for index in np.argsort(order))
        yield (
            f"has swapped sides: it reads the distances as {sides}",
            to_boxes(distances[:, order], centers) * stride,
        )
    factor = float(np.abs(boxes[:, SIZE_COLUMNS]).sum() / np.abs(grid_boxes[:, SIZE_COLUMNS]).sum())
    yield f"has a wrong stride: it multiplies by {factor:.3g}", grid_boxes * np.float32(factor)
    shift = np.median(boxes - grid_boxes * stride, axis=0) * [1, 1, 0, 0]
    yield f"shifts centres by {shift[0]:+.2f}, {shift[1]:+.2f} px", grid_boxes * stride + shift
