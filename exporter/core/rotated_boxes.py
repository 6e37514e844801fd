"""Arithmetic on rotated boxes: rows of cx, cy, w, h and an angle in radians. The width lies along (cos, sin)."""

from collections.abc import Iterable

import cv2
import numpy as np

from exporter.core.boxes import Floats

_MIN_DISTANCE, _MAX_DISTANCE, _EPSILON = 1e-7, 100, 1e-7
_CORNER_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)


def rotate_points(points: Floats, angles: Floats) -> Floats:
    """Rotate [..., xy] about the origin. With y pointing down, a positive angle is clockwise."""
    cos, sin, x, y = np.cos(angles), np.sin(angles), points[..., 0], points[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def to_polygons(xywhr: Floats) -> Floats:
    """Return each box's four corners: [boxes, 4, xy]."""
    return xywhr[:, None, :2] + rotate_points(_CORNER_SIGNS * xywhr[:, None, 2:4] / 2, xywhr[:, 4:])


def to_enclosing_boxes(xywhr: Floats) -> Floats:
    """Return x1, y1, x2, y2 of the smallest upright box around each rotated one."""
    corners = to_polygons(xywhr)
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def fit_rotated_boxes(polygons: Iterable[Floats]) -> Floats:
    """Return the smallest rotated box around each of `polygons`, with w >= h and an angle from -pi/4 to 3pi/4."""
    rectangles = (cv2.minAreaRect(polygon.astype(np.float32)) for polygon in polygons)
    rows = [(*center, max(size), min(size), degrees + 90 * (size[0] < size[1])) for center, size, degrees in rectangles]
    xywhr = np.array(rows, np.float32).reshape(-1, 5)
    xywhr[:, 4] = np.radians((xywhr[:, 4] + 45) % 180 - 45)
    return xywhr


def compute_probiou(first: Floats, second: Floats) -> Floats:
    """Return the ProbIoU of rotated boxes, with broadcasting: 1 minus the Hellinger distance of their Gaussians."""
    first_terms, second_terms = _compute_covariance(first), _compute_covariance(second)
    xx, yy, xy = ((one + other) / 2 for one, other in zip(first_terms, second_terms, strict=True))
    dx, dy = (first[..., axis].astype(np.float64) - second[..., axis] for axis in range(2))
    determinant = np.maximum(xx * yy - xy * xy, _EPSILON)
    root_determinants = (np.abs(boxes[..., 2].astype(np.float64) * boxes[..., 3]) / 12 for boxes in (first, second))
    offset_term = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / determinant / 8
    shape_term = np.log(determinant / np.maximum(np.multiply(*root_determinants), _EPSILON)) / 2
    distance = np.clip(offset_term + shape_term, _MIN_DISTANCE, _MAX_DISTANCE)
    return np.asarray(1 - np.sqrt(1 - np.exp(-distance) + _EPSILON), np.float32)


def _compute_covariance(xywhr: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the xx, yy and xy terms for a uniform distribution over each box."""
    _, _, width, height, angle = np.moveaxis(xywhr.astype(np.float64), -1, 0)
    along, across, cos, sin = width * width / 12, height * height / 12, np.cos(angle), np.sin(angle)
    return along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos, (along - across) * cos * sin
