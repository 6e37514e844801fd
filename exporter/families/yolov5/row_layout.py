"""Verify from its values that an output is YOLOv5's rows: cx, cy, w, h in pixels, objectness, class scores.

Whatever the image, the decode keeps a row's center within one stride of the center of its grid cell. So the output
for one probe image shows which columns are centers and in which unit, even for an engine, whose graph is hidden.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Ints, Size
from exporter.core.output_spec import SCORE_TOLERANCE
from exporter.errors import CheckError, InputError
from exporter.families.yolov5.head import OBJECTNESS

_STRIDES = (2, 4, 8, 16, 32, 64, 128, 256)
_MIN_GRID_SIDE = 4
"""Cells along the longer side of the finest level. In a coarser grid, any point is near any cell."""
_MAX_ANCHOR_COUNT = 32
_MAX_SAMPLE_COUNT = 4096
_MIN_INLIER_FRACTION = 0.99
_ROUNDING_FRACTION = 0.005
"""Tolerance for FP16 or 8-bit coordinates, as a fraction of the input's longer side."""
_MAX_UNSCALED_VALUE = 4
"""Upper bound of (2 * sigmoid)^2: a box size that was not multiplied by an anchor."""
CLASS_INDEX_FAULT = "the last column is a class index, not a class score"


def check_row_layout(rows: Floats, size: Size, model: object) -> None:
    """Check `rows`, the output of `model` for one image of `size`, without mask coefficients.

    Raises `InputError` with the layout found if it is not YOLOv5's, and `CheckError` for NaN or infinity.
    """
    if not np.isfinite(rows).all():
        raise CheckError(f"{model} returned NaN or infinity, so its results cannot be used")
    if rows.ndim != 2 or not len(rows) or rows.shape[1] <= OBJECTNESS + 1:
        raise make_layout_error(model, f"its output for one image has shape {list(rows.shape)}")
    if fault := _find_quantization_fault(rows) or _find_box_fault(rows, size) or _find_score_fault(rows):
        raise make_layout_error(model, fault)


def make_layout_error(model: object, fault: str) -> InputError:
    return InputError(
        f"{model}: {fault}. Expected YOLOv5's rows: cx, cy, w, h in input pixels, objectness, then class scores from "
        "0 to 1. Export from the checkpoint with yolo-export"
    )


def _find_quantization_fault(rows: Floats) -> str | None:
    values = np.unique(rows[:: -(-len(rows) // _MAX_SAMPLE_COUNT)])
    if not 1 < len(values) <= 256 or values[-1] <= _MAX_UNSCALED_VALUE:
        return None
    step = np.diff(values).min()
    levels = (values - values[0]) / step
    if levels[-1] > 256 or not np.allclose(levels, levels.round(), atol=0.05):
        return None
    return (
        f"its output is quantized with pixels and scores on one 8-bit scale (step={step:.3g}), which destroys the "
        "scores. The decode must stay in floating point"
    )


def _find_box_fault(rows: Floats, size: Size) -> str | None:
    xy, wh, extent = rows[:, :2], rows[:, 2:4], np.array(size[::-1], np.float32)
    if _has_class_index(rows) and np.mean(wh >= xy) >= _MIN_INLIER_FRACTION:
        return "its rows are x1, y1, x2, y2, score, class index"
    if _matches_grid((xy + wh) / 2, size):
        return "its boxes are corners (x1, y1, x2, y2)"
    if _matches_grid(xy, size):
        if wh.max() <= _MAX_UNSCALED_VALUE or wh.min() < -_ROUNDING_FRACTION * max(size):
            return f"its widths and heights are not in pixels (min={wh.min():.3g}, max={wh.max():.3g})"
        return None
    for centers, fault in (
        (xy * extent, "its boxes are normalized to the range 0 to 1"),
        ((xy + wh) / 2 * extent, "its boxes are corners (x1, y1, x2, y2) normalized to the range 0 to 1"),
        (xy + wh / 2, "its boxes start at the top left corner (x1, y1, w, h)"),
        (xy[:, ::-1], "its boxes have y before x"),
        (rows[:2].T, "its output is transposed: [values, rows]"),
    ):
        if _matches_grid(centers, size):
            return fault
    if np.abs(xy).mean() <= _MAX_UNSCALED_VALUE:
        return "its rows are not decoded: no grid or anchors were applied to the boxes"
    return f"its {len(rows)} rows are not one box per anchor and grid cell of a {size[0]}x{size[1]} input"


def _find_score_fault(rows: Floats) -> str | None:
    scores, objectness = rows[:, OBJECTNESS:], rows[:, OBJECTNESS]
    if _has_class_index(rows):
        return CLASS_INDEX_FAULT
    if scores.min() < -SCORE_TOLERANCE or scores.max() > 1 + SCORE_TOLERANCE:
        return (
            f"its scores are outside 0 to 1 (min={scores.min():.3g}, max={scores.max():.3g}), "
            "as logits, landmarks and angles are"
        )
    if not scores.any():
        return "every score is 0, as when pixels and scores share an 8-bit scale"
    if objectness.min() < 1 and (scores[:, 1:].max(axis=1) <= objectness).all():
        return "its class scores are already multiplied by objectness"
    return None


def _has_class_index(rows: Floats) -> bool:
    """Return whether the last column holds integers. All ones do not count: one class's score rounds to 1 in FP16."""
    column = rows[:, -1]
    return rows.shape[1] == OBJECTNESS + 2 and bool((column == column.round()).all() and (column != 1).any())


def _matches_grid(centers: NDArray[np.floating], size: Size) -> bool:
    """Return whether some arrangement of levels and anchors puts `centers`, [rows, 2], in their own cells."""
    indices = np.linspace(0, len(centers) - 1, min(len(centers), _MAX_SAMPLE_COUNT)).astype(np.int64)
    for cell_centers, strides in _enumerate_grids(len(centers), indices, size):
        distances = np.abs(centers[indices] - cell_centers).max(axis=1)
        if np.mean(distances <= strides + _ROUNDING_FRACTION * max(size)) >= _MIN_INLIER_FRACTION:
            return True
    return False


def _enumerate_grids(row_count: int, indices: Ints, size: Size) -> Iterator[tuple[Floats, Ints]]:
    """Yield the cell centers and strides of the rows at `indices`, for each arrangement with `row_count` rows."""
    for level_count in range(1, len(_STRIDES) + 1):
        for ascending in combinations(_STRIDES, level_count):
            if ascending[0] * _MIN_GRID_SIDE > max(size):
                continue
            for strides in (np.array(ascending), np.array(ascending[::-1])):
                heights, widths = -(-size[0] // strides), -(-size[1] // strides)
                cell_counts = heights * widths
                anchor_count, remainder = divmod(row_count, cell_counts.sum())
                if remainder or not 1 <= anchor_count <= _MAX_ANCHOR_COUNT:
                    continue
                starts = anchor_count * (np.cumsum(cell_counts) - cell_counts)
                levels = np.searchsorted(starts, indices, side="right") - 1
                offsets = indices - starts[levels]
                for cells in (offsets % cell_counts[levels], offsets // anchor_count):  # anchor-major, cell-major
                    grid = np.column_stack(np.divmod(cells, widths[levels])[::-1])
                    yield (grid + 0.5) * strides[levels, None], strides[levels]
