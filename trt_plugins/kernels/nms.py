"""The score filter, and exact greedy non-maximum suppression with no limit on the number of candidates."""

import triton
import triton.language as tl


@triton.jit
def _is_score(value: tl.tensor) -> tl.tensor:
    return (value >= -0.001) & (value <= 1.001)


@triton.jit
def score(
    rows: tl.tensor,
    class_mask: tl.tensor,
    row_count: tl.int32,
    image_stride: tl.int32,
    row_stride: tl.int32,
    column_stride: tl.int32,
    objectness_column: tl.int32,
    first_class_column: tl.int32,
    class_count: tl.int32,
    conf_bits: tl.int32,
    boxes: tl.tensor,
    confidence: tl.tensor,
    class_id: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Give each row of one image its confidence: zero unless it is a candidate, NaN if a value is invalid.

    Confidence never exceeds objectness, so most rows are read no further than that. If `objectness_column` is 0,
    objectness counts as 1. Only candidates get corners and a class. `class_mask` has a byte for each class.
    """
    image, row_index = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    is_row, index = row_index < row_count, image * row_count + row_index
    row = rows + image * image_stride + row_index * row_stride
    threshold = conf_bits.to(tl.float32, bitcast=True)
    has_objectness = is_row & (tl.full([TILE], objectness_column, tl.int32) > 0)
    objectness = tl.load(row + objectness_column * column_stride, has_objectness, 1.0).to(tl.float32)
    is_above_threshold = is_row & (objectness > threshold)
    is_valid = _is_score(objectness)
    best, best_class = tl.full([TILE], -1.0, tl.float32), tl.zeros([TILE], tl.int32)
    classes = tl.max(is_above_threshold.to(tl.int32)) * class_count
    class_index = 0
    while class_index < classes:
        value = tl.load(row + (first_class_column + class_index) * column_stride, is_above_threshold, 0.0).to(
            tl.float32
        )
        is_valid &= _is_score(value)
        best_class = tl.where(value > best, class_index, best_class)
        best = tl.where(value > best, value, best)
        class_index += 1

    passes = (
        is_above_threshold
        & (objectness * best > threshold)
        & (tl.load(class_mask + best_class, is_above_threshold, 0) != 0)
    )
    for axis in tl.static_range(2):
        center = tl.load(row + axis * column_stride, is_above_threshold, 0.0).to(tl.float32)
        half = tl.load(row + (2 + axis) * column_stride, is_above_threshold, 0.0).to(tl.float32) * 0.5
        is_valid &= tl.abs(center) + tl.abs(half) < float("inf")
        tl.store(boxes + index * 4 + axis, center - half, passes)
        tl.store(boxes + index * 4 + 2 + axis, center + half, passes)
    tl.store(class_id + index, best_class, passes)
    tl.store(confidence + index, tl.where(is_valid, tl.where(passes, objectness * best, 0.0), float("nan")), is_row)


@triton.jit
def _make_sort_key(confidence: tl.tensor, row: tl.tensor, alive: tl.tensor) -> tl.tensor:
    """Return an integer that is largest for the highest confidence, then the first row. Floats sort as their bits."""
    return tl.where(alive, (confidence.to(tl.int32, bitcast=True).to(tl.int64) << 32) | (0x7FFFFFFF - row), 0)


@triton.jit
def _load_corners(boxes: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    box = boxes + row * 4
    return (
        tl.load(box, mask, 0.0),
        tl.load(box + 1, mask, 0.0),
        tl.load(box + 2, mask, 0.0),
        tl.load(box + 3, mask, 0.0),
    )


@triton.jit
def _scan_candidates(
    confidence: tl.tensor, rows: tl.int32, queue: tl.tensor, SCAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """List one image's candidates in `queue`. Return their count, the best sort key, and whether there is a NaN."""
    best_keys, has_nan = tl.zeros([SCAN], tl.int64), tl.zeros([SCAN], tl.int32)
    candidates = 0
    scanned = 0
    while scanned < rows:
        index = scanned + tl.arange(0, SCAN)
        value = tl.load(confidence + index, index < rows, 0.0)
        has_nan |= (value != value).to(tl.int32)
        best_keys = tl.maximum(best_keys, _make_sort_key(value, index, value > 0))
        listed = (value > 0).to(tl.int32)
        tl.store(queue + candidates + tl.cumsum(listed, 0) - 1, index, value > 0)
        candidates += tl.sum(listed)
        scanned += SCAN
    return candidates, tl.max(best_keys), tl.max(has_nan) > 0


@triton.jit
def list_candidates(
    confidence: tl.tensor, rows: tl.int32, counts: tl.tensor, row_indices: tl.tensor, SCAN: tl.constexpr
) -> None:
    """Write the rows of one image's candidates in order, and their count, which is -1 if any confidence is NaN."""
    image = tl.program_id(0).to(tl.int64)
    count, _, has_nan = _scan_candidates(confidence + image * rows, rows, row_indices + image * rows, SCAN)
    tl.store(counts + image, tl.where(has_nan, -1, count))


@triton.jit
def suppress(
    boxes: tl.tensor,
    confidence: tl.tensor,
    class_id: tl.tensor,
    rows: tl.int32,
    max_det: tl.int32,
    iou_bits: tl.int32,
    agnostic: tl.int32,
    num_dets: tl.tensor,
    det_boxes: tl.tensor,
    det_scores: tl.tensor,
    det_classes: tl.tensor,
    queue: tl.tensor,
    SCAN: tl.constexpr,
    TILE: tl.constexpr,
    WRITES_ROWS: tl.constexpr,
) -> None:
    """Write one image's detections, padded with zeros. `num_dets` is -1 if any confidence is NaN.

    With `WRITES_ROWS`, `det_classes` receives each detection's row instead of its class.

    The candidates' rows are listed in `queue`, which has room for every row. Each pass over that list removes what
    the last kept box suppresses, and finds the best that is left. So nothing is sorted, and no pair is stored.
    """
    image = tl.program_id(0).to(tl.int64)
    boxes += image * rows * 4
    confidence += image * rows
    class_id += image * rows
    queue += image * rows
    det_boxes += image * max_det * 4
    det_scores += image * max_det
    det_classes += image * max_det
    threshold = iou_bits.to(tl.float32, bitcast=True)
    any_class = tl.full([TILE], agnostic, tl.int32) != 0  # the interpreter spreads a scalar comparison as integers

    candidates, best, has_nan = _scan_candidates(confidence, rows, queue, SCAN)
    det_count = 0
    while (best > 0) & (det_count < max_det):
        tl.debug_barrier()  # other threads wrote the queue
        winner = 0x7FFFFFFF - (best & 0x7FFFFFFF).to(tl.int32)
        winner_class = tl.load(class_id + winner)
        ax1, ay1, ax2, ay2 = _load_corners(boxes, winner, best > 0)
        tl.store(det_boxes + det_count * 4, ax1)
        tl.store(det_boxes + det_count * 4 + 1, ay1)
        tl.store(det_boxes + det_count * 4 + 2, ax2)
        tl.store(det_boxes + det_count * 4 + 3, ay2)
        tl.store(det_scores + det_count, tl.load(confidence + winner))
        tl.store(det_classes + det_count, winner if WRITES_ROWS else winner_class)
        det_count += 1

        keys = tl.zeros([TILE], tl.int64)
        start = 0
        while start < candidates:
            position = start + tl.arange(0, TILE)
            row = tl.load(queue + position, position < candidates, -1)
            alive = row >= 0
            is_comparable = alive & ((tl.load(class_id + row, alive, 0) == winner_class) | any_class)
            bx1, by1, bx2, by2 = _load_corners(boxes, row, is_comparable)
            width = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0)
            intersection = width * tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0.0)
            union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
            overlap = tl.div_rn(intersection, tl.maximum(union, 1.1754943508222875e-38))
            is_suppressed = (row == winner) | (is_comparable & (overlap > threshold))
            tl.store(queue + position, -1, is_suppressed)
            keys = tl.maximum(keys, _make_sort_key(tl.load(confidence + row, alive, 0.0), row, alive & ~is_suppressed))
            start += TILE
        best = tl.max(keys)

    tl.store(num_dets + image, tl.where(has_nan, -1, det_count))
    while det_count < max_det:
        slot = det_count + tl.arange(0, TILE)
        tl.store(det_scores + slot, 0.0, slot < max_det)
        tl.store(det_classes + slot, 0, slot < max_det)
        for corner in tl.static_range(4):
            tl.store(det_boxes + slot * 4 + corner, 0.0, slot < max_det)
        det_count += TILE
