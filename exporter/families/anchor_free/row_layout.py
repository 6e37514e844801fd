"""Verify from its values that an output is anchor-free rows: cx, cy, w, h in pixels, then class scores.

A row's box is measured from its own grid cell, so whatever the image, it usually contains that cell's center.
"""

import numpy as np

from exporter.core.boxes import Floats, Size, to_corners
from exporter.core.output_spec import BOX_COLUMNS, SCORE_COLUMNS, SCORE_TOLERANCE
from exporter.errors import CheckError, InputError
from exporter.families.anchor_free.head import AnchorFreeHead

_STRIDES = (4, 8, 16, 32, 64, 128)
_MIN_INSIDE_FRACTION = 0.5
"""A head with one bin per side may give negative distances where there is no object."""


def infer_strides(row_count: int, size: Size) -> tuple[int, ...] | None:
    """Return two or more consecutive strides whose grids on an input of `size` have `row_count` cells, or None."""
    for start in range(len(_STRIDES)):
        for stop in range(start + 2, len(_STRIDES) + 1):
            counts = [(size[0] // stride) * (size[1] // stride) for stride in _STRIDES[start:stop]]
            if sum(counts) == row_count and all(counts):
                return _STRIDES[start:stop]
    return None


def check_row_layout(rows: Floats, size: Size, model: object) -> None:
    """Check `rows`, the output of `model` for one image of `size`.

    Raises `InputError` with the layout found if it is another, and `CheckError` for NaN or infinity.
    """
    if not np.isfinite(rows).all():
        raise CheckError(f"{model} returned NaN or infinity, so its results cannot be used")
    if fault := _find_box_fault(rows[:, BOX_COLUMNS], size) or _find_score_fault(rows[:, SCORE_COLUMNS]):
        raise InputError(
            f"{model}: {fault}. Expected, per grid cell: cx, cy, w, h in input pixels, then class scores from 0 to 1. "
            "Export from the checkpoint with yolo-export"
        )


def _find_box_fault(boxes: Floats, size: Size) -> str | None:
    strides = infer_strides(len(boxes), size)
    if strides is None:
        return f"its {len(boxes)} rows are not one box per grid cell of a {size[0]}x{size[1]} input"
    centers, row_strides = AnchorFreeHead(strides, 1, 1).make_grid(size)
    points, extent = centers * row_strides, np.array(size[::-1] * 2, np.float32)
    interpretations = {
        None: to_corners(boxes),
        "its boxes are corners (x1, y1, x2, y2)": boxes,
        "its boxes are normalized to the range 0 to 1": to_corners(boxes) * extent,
        "its boxes are in grid units": to_corners(boxes) * row_strides,
    }
    fractions = {
        fault: np.mean((corners[:, :2] <= points) & (points <= corners[:, 2:]))
        for fault, corners in interpretations.items()
    }
    fault = max(fractions, key=fractions.__getitem__)
    return fault if fractions[fault] >= _MIN_INSIDE_FRACTION else "its boxes are not decoded from their grid cells"


def _find_score_fault(scores: Floats) -> str | None:
    if scores.min() < -SCORE_TOLERANCE or scores.max() > 1 + SCORE_TOLERANCE:
        return (
            f"its scores are outside 0 to 1 (min={scores.min():.3g}, max={scores.max():.3g}), "
            "as logits, keypoints and angles are"
        )
    return None if scores.any() else "every score is 0, as when pixels and scores share an 8-bit scale"
