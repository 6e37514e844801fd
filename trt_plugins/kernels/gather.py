"""Copying selected rows of a network's output, so that only those are downloaded."""

import triton
import triton.language as tl


@triton.jit
def gather(
    rows: tl.tensor,
    image_stride: tl.int32,
    row_stride: tl.int32,
    column_stride: tl.int32,
    column_count: tl.int32,
    capacity: tl.int32,
    counts: tl.tensor,
    row_indices: tl.tensor,
    gathered: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy the first `counts` rows in each image's `row_indices`, [batch, capacity], to [batch, capacity, columns]."""
    image = tl.program_id(2).to(tl.int64)
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_selected, index = slot < tl.load(counts + image), image * capacity + slot
    row, is_copied = tl.load(row_indices + index, is_selected, 0), is_selected & (column < column_count)
    value = tl.load(rows + image * image_stride + row * row_stride + column * column_stride, is_copied, 0.0)
    tl.store(gathered + index * column_count + column, value.to(tl.float32), is_copied)
