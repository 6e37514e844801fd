"""Array types and box arithmetic."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Image: TypeAlias = NDArray[np.uint8]
"""Height x width x 3 in OpenCV's channel order, BGR."""
Size: TypeAlias = tuple[int, int]
"""Height, then width."""
Shape: TypeAlias = tuple[int, int, int]
"""Batch, height, width."""


def format_shape(shape: Shape) -> str:
    """Format `shape` as the shape flags take it."""
    return f"{shape[0]}x3x{shape[1]}x{shape[2]}"


def to_corners(boxes: Floats) -> Floats:
    """Convert rows of cx, cy, w, h to x1, y1, x2, y2."""
    half_size = boxes[:, 2:4] / 2
    return np.concatenate([boxes[:, :2] - half_size, boxes[:, :2] + half_size], axis=1)


def to_centers(boxes: Floats) -> Floats:
    """Convert rows of x1, y1, x2, y2 to cx, cy, w, h."""
    return np.concatenate([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], axis=1, dtype=np.float32)


def compute_iou(first: Floats, second: Floats) -> Floats:
    """Return the intersection over union of every pair of corner boxes. It is 0 for a box with no area."""
    ax1, ay1, ax2, ay2 = np.ascontiguousarray(first.T)[:, :, None]
    bx1, by1, bx2, by2 = np.ascontiguousarray(second.T)
    # A clip at both ends is faster than a maximum with a scalar.
    intersection = (np.minimum(ax2, bx2) - np.maximum(ax1, bx1)).clip(0, np.inf)
    intersection *= (np.minimum(ay2, by2) - np.maximum(ay1, by1)).clip(0, np.inf)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    ratio: Floats = intersection / union.clip(np.finfo(np.float32).tiny, np.inf)
    return ratio
