"""Letterbox, in the fixed-point arithmetic of OpenCV's bilinear resize, so that a CPU and a GPU build one tensor."""

import triton
import triton.language as tl


@triton.jit
def _compute_taps(
    index: tl.tensor, scale_bits: tl.tensor, last: tl.tensor, SNAP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the two source positions for each resized one, and their weights out of 2048."""
    position = ((index.to(tl.float64) + 0.5) * scale_bits.to(tl.float64, bitcast=True) - 0.5).to(tl.float32)
    low = tl.floor(position).to(tl.int32)
    fraction = position - low.to(tl.float32)
    if SNAP:  # at the left and right edges OpenCV reads one pixel; at the top and bottom it blends a row with itself
        fraction = tl.where((low < 0) | (low >= last), 0.0, fraction)
    # Adding 2**23 rounds to the nearest even integer, and leaves that in the low bits.
    low_weight = ((1.0 - fraction) * 2048.0 + 8388608.0).to(tl.int32, bitcast=True) & 4095
    high_weight = (fraction * 2048.0 + 8388608.0).to(tl.int32, bitcast=True) & 4095
    return tl.minimum(tl.maximum(low, 0), last), tl.minimum(tl.maximum(low + 1, 0), last), low_weight, high_weight


@triton.jit
def letterbox(
    frames: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    pad_value: tl.int32,
    tensor: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill one tile of `tensor`, [batch, 3, height, width] in RGB from 0 to 1. `frames` holds `launches.FRAME`s."""
    image = tl.program_id(2).to(tl.int64)
    frame = frames + image * 12
    pixels = tl.load(frame).to(tl.pointer_type(tl.uint8))
    row_step, column_step, channel_step = tl.load(frame + 1), tl.load(frame + 2), tl.load(frame + 3)
    last_row, last_column = tl.load(frame + 4).to(tl.int32) - 1, tl.load(frame + 5).to(tl.int32) - 1
    y = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    x = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, column = y - tl.load(frame + 8).to(tl.int32), x - tl.load(frame + 9).to(tl.int32)
    inside = (row >= 0) & (row < tl.load(frame + 6)) & (column >= 0) & (column < tl.load(frame + 7))
    top, bottom, top_weight, bottom_weight = _compute_taps(row, tl.load(frame + 10), last_row, False)
    left, right, left_weight, right_weight = _compute_taps(column, tl.load(frame + 11), last_column, True)

    for channel in tl.static_range(3):
        plane = pixels + (2 - channel) * channel_step
        upper, lower = plane + top * row_step, plane + bottom * row_step
        above = tl.load(upper + left * column_step, inside, 0).to(tl.int32) * left_weight
        above += tl.load(upper + right * column_step, inside, 0).to(tl.int32) * right_weight
        below = tl.load(lower + left * column_step, inside, 0).to(tl.int32) * left_weight
        below += tl.load(lower + right * column_step, inside, 0).to(tl.int32) * right_weight
        value = (((top_weight * (above >> 4)) >> 16) + ((bottom_weight * (below >> 4)) >> 16) + 2) >> 2
        value = tl.div_rn(tl.where(inside, value, pad_value).to(tl.float32), 255.0)
        target = tensor + ((image * 3 + channel) * height + y) * width + x
        tl.store(target, value.to(tensor.dtype.element_ty), (y < height) & (x < width))
