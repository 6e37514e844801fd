"""Distinguishing box-and-keypoint rows from polygons. Both are a class and an even number of coordinates."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from exporter.core.boxes import Floats
from exporter.errors import InputError

_MAX_SAMPLED_ROWS, _MAX_KEYPOINTS = 200, 200
_MIN_KEYPOINTS, _MIN_ROWS = 4, 8
"""With fewer keypoints and fewer rows than these, polygons resemble boxes too often."""
_BOX_MARGIN = 0.1
"""How far a keypoint may lie outside its box, as a fraction of the box's size."""


class PolygonCheck:
    """Collects the rows of a split that were parsed as polygons, and rejects them if they are boxes with keypoints."""

    def __init__(self) -> None:
        self._row_counts: Counter[int] = Counter()
        self._rows: dict[int, list[tuple[Path, Floats]]] = defaultdict(list)

    def add_polygons(self, path: Path, polygons: Iterable[Floats]) -> None:
        for polygon in polygons:
            self._row_counts[len(polygon)] += 1
            if self._row_counts[len(polygon)] <= _MAX_SAMPLED_ROWS:
                self._rows[len(polygon)].append((path, polygon))

    def validate_rows(self) -> None:
        """Raise InputError if the rows of one length, which are at least half of all, are boxes with keypoints."""
        for vertex_count, row_count in self._row_counts.items():
            keypoint_count, rows = vertex_count - 2, self._rows[vertex_count]
            if 2 * row_count < self._row_counts.total() or keypoint_count > _MAX_KEYPOINTS:
                continue
            if keypoint_count < _MIN_KEYPOINTS and row_count < _MIN_ROWS:
                continue
            if _are_boxes_with_keypoints(np.stack([polygon for _, polygon in rows])):
                raise InputError(
                    f"{rows[0][0]}: its rows of {2 * vertex_count + 1} values look like a box and {keypoint_count} "
                    f"keypoints (landmarks), not a polygon. To use the boxes, add `kpt_shape: [{keypoint_count}, 2]` "
                    "to data.yaml. If they are polygons, add `kpt_shape: []`"
                )


def _are_boxes_with_keypoints(rows: Floats) -> bool:
    """Test `rows`, of shape [row, vertex, xy], taking vertex 0 as a box's center and vertex 1 as its size."""
    center, size, keypoints = rows[:, :1], rows[:, 1:2], rows[:, 2:]
    is_in_image = (np.abs(center - 0.5) + size / 2 <= 0.5 + _BOX_MARGIN).all(axis=(1, 2))
    is_in_box = (np.abs(rows - center) <= size * (0.5 + _BOX_MARGIN)).all(axis=2)
    is_missing = (keypoints <= 0).all(axis=2)
    fits_box = is_in_image & (is_in_box[:, 2:] | is_missing).all(axis=1)
    # A small polygon also fits the box that its first two vertices describe, so its shape must be implausible too.
    low, high = keypoints.min(axis=1), keypoints.max(axis=1)
    starts_at_center = (np.abs(center[:, 0] - (low + high) / 2) <= (high - low) / 8).all(axis=1)
    intersects = np.array([_has_self_intersection(polygon) for polygon in rows])
    if fits_box.mean() >= 0.8 and (intersects | starts_at_center | ~is_in_box[:, 1]).mean() >= 0.5:
        return True
    return bool(keypoints.shape[1] >= _MIN_KEYPOINTS and is_in_image.mean() >= 0.95 and intersects.mean() >= 0.5)


def _has_self_intersection(polygon: Floats) -> bool:
    """Return whether two edges intersect: the endpoints of each lie on opposite sides of the other."""
    edges = np.roll(polygon, -1, axis=0) - polygon
    offsets = polygon[None] - polygon[:, None]
    sides = np.sign(edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0])
    straddles = sides * np.roll(sides, -1, axis=1) < 0
    return bool((straddles & straddles.T).any())
