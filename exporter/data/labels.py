"""YOLO text labels."""

import math
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from exporter.core.boxes import Floats, Size, to_corners
from exporter.core.keypoints import BOX_AREA_FRACTION, KeypointLabel
from exporter.data.text import read_text_lines
from exporter.errors import InputError

MAX_LABELS, _MAX_BYTES, _MAX_ROW_LENGTH = 100_000, 64 << 20, 4 << 20
COORDINATE_TOLERANCE = 0.05
"""The maximum distance of a valid coordinate outside the image, as a fraction of the image's size."""

LabeledBox = tuple[int, float, float, float, float]
"""Class, x1, y1, x2, y2, normalized."""
Outline = list[Floats] | dict[str, Any] | None
"""An object's polygons, as normalized x and y; or its mask in COCO's run-length encoding."""
ObjectShape = Outline | KeypointLabel
"""What a label has besides its box."""


@dataclass(frozen=True, eq=False)
class LabelFormat:
    """The rows that label files are expected to have. The default takes boxes and polygons."""

    keypoint_shape: tuple[int, int] | None = None
    """The number of keypoints after the box, and of the values of each."""
    sigmas: Floats | None = None
    """For OKS. If None, keypoints are skipped."""
    needs_quadrilaterals: bool = False


_BOXES_AND_POLYGONS = LabelFormat()


def to_labels(boxes: Iterable[LabeledBox]) -> Floats:
    """Convert `boxes` to rows of class, cx, cy, w, h, clipped to the image, without duplicates or zero-area boxes."""
    rows = np.array(list(dict.fromkeys(boxes)), np.float64).reshape(-1, 5)
    low, high = rows[:, 1:3].clip(0, 1), rows[:, 3:].clip(0, 1)
    return np.column_stack([rows[:, 0], (low + high) / 2, high - low])[(high > low).all(axis=1)].astype(np.float32)


def to_pixels(labels: Floats, size: Size) -> Floats:
    """Convert `labels` to x1, y1, x2, y2 in pixels of an image of `size`."""
    return to_corners(labels[:, 1:] * np.array(size[::-1] * 2, np.float32))


@dataclass(frozen=True, eq=False)
class Sample:
    image: Path
    labels: Floats = field(default_factory=lambda: to_labels([]))
    """Rows of class, cx, cy, w, h, normalized to the upright image."""
    crowds: Floats = field(default_factory=lambda: to_labels([]))
    """The same for COCO's crowd regions: not trained on, and detections in them do not count."""
    outlines: tuple[Outline, ...] = ()
    """One outline per label. Empty if any label has none."""
    keypoints: tuple[KeypointLabel, ...] = ()
    """The same for keypoints."""

    def get_polygons(self, size: Size) -> list[Floats] | None:
        """Return each label's vertices in pixels of an image of `size`, or None unless every label has a polygon."""
        extent = np.array(size[::-1], np.float32)
        polygons = [np.vstack(outline) * extent for outline in self.outlines if isinstance(outline, list)]
        return polygons if len(polygons) == len(self.labels) else None


def to_sample(image: Path, objects: Mapping[LabeledBox, ObjectShape], crowds: Iterable[LabeledBox] = ()) -> Sample:
    labels = to_labels(objects)
    shapes = [shape for box, shape in objects.items() if shape and len(to_labels([box]))]
    shapes = shapes if len(shapes) == len(labels) else []
    outlines = tuple(shape for shape in shapes if not isinstance(shape, KeypointLabel))
    keypoints = tuple(shape for shape in shapes if isinstance(shape, KeypointLabel))
    return Sample(image, labels, to_labels(crowds), outlines, keypoints)


def parse_keypoints(values: Sequence[float], area: float, sigmas: Floats) -> KeypointLabel:
    """Parse normalized x, y and optionally a visibility per keypoint. Raises ValueError for an invalid value."""
    points = np.array(values, np.float32).reshape(len(sigmas), -1)
    is_labeled = points[:, 2] > 0 if points.shape[1] == 3 else (points >= 0).all(axis=1)
    labeled_points = points[is_labeled, :2]
    if not np.isfinite(points).all() or (np.abs(labeled_points - 0.5) > 0.5 + COORDINATE_TOLERANCE).any():
        raise ValueError("a labeled keypoint is not a finite position inside the image")
    return KeypointLabel(np.column_stack([points[:, :2], is_labeled]), area, sigmas)


def list_label_paths(image: Path) -> list[Path]:
    """Return the candidate label files: under `labels` instead of the last `images` directory, then beside `image`."""
    parts = list(image.absolute().with_suffix(".txt").parts)
    directory_indices = [index for index, part in enumerate(parts[:-1]) if part == "images"][-1:]
    return [*(Path(*parts[:index], "labels", *parts[index + 1 :]) for index in directory_indices), Path(*parts)]


def find_label_file(image: Path) -> Path | None:
    """Return None for a background image. Raises InputError if a label file may exist but cannot be read."""
    for candidate in list_label_paths(image):
        for path in (candidate, candidate.with_suffix(".TXT")):
            try:
                if stat.S_ISREG(path.stat().st_mode):
                    return path
                raise InputError(f"{path}: expected a label file, got a directory or a special file")
            except (FileNotFoundError, NotADirectoryError):
                for link in (path, path.parent):
                    if link.is_symlink() and not link.exists():
                        raise InputError(f"{link}: the symlink's target, {link.readlink()}, is missing") from None
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}") from error
    return None


def read_objects(
    path: Path, class_count: int, label_format: LabelFormat = _BOXES_AND_POLYGONS
) -> dict[LabeledBox, ObjectShape]:
    objects: dict[LabeledBox, ObjectShape] = {}
    for row_index, (line_number, line) in enumerate(read_text_lines(path, _MAX_BYTES)):
        if row_index == MAX_LABELS:
            raise InputError(f"{path}: it has more than {MAX_LABELS:,} labels, the limit for one image")
        try:
            box, objects[box] = _parse_row(line, class_count, label_format)
        except ValueError as error:
            raise InputError(f"{path}:{line_number}: {error}") from None
    return objects


def _parse_row(line: str, class_count: int, label_format: LabelFormat) -> tuple[LabeledBox, ObjectShape]:
    if len(line) > _MAX_ROW_LENGTH:
        raise ValueError(f"the row has {len(line):,} characters, and the limit is {_MAX_ROW_LENGTH:,}")
    try:
        class_id, *values = map(float, line.split())
    except ValueError:
        raise ValueError(f"expected numbers with decimal points, separated by spaces, not {line[:60]!r}") from None
    if label_format.needs_quadrilaterals and len(values) != 8:
        raise ValueError(
            "the model has oriented boxes, whose rows are `class x1 y1 x2 y2 x3 y3 x4 y4`, "
            f"but there are {len(values) + 1} values"
        )
    keypoint_values: list[float] = []
    if label_format.keypoint_shape:
        value_count = 4 + math.prod(label_format.keypoint_shape)
        if len(values) not in (4, value_count):
            raise ValueError(f"`kpt_shape:` implies {1 + value_count} values, but there are {len(values) + 1}")
        values, keypoint_values = values[:4], values[4:]
    hint = ". If keypoints follow the box, declare them with `kpt_shape:` in data.yaml" if len(values) > 5 else ""
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"expected `class cx cy w h` or a class and a polygon, but there are {len(values) + 1} values{hint}"
        )
    if not math.isfinite(class_id) or class_id % 1 or not 0 <= class_id < class_count:
        raise ValueError(f"class {class_id:g} is not one of the {class_count} classes, 0 to {class_count - 1}")
    if out_of_range := [value for value in values if not -COORDINATE_TOLERANCE <= value <= 1 + COORDINATE_TOLERANCE]:
        raise ValueError(f"coordinates are fractions of the image from 0 to 1, not {out_of_range[0]:g}{hint}")
    if len(values) > 4:
        box = int(class_id), min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        return box, [np.array(values, np.float32).reshape(-1, 2)]
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError(f"the box has a negative size: w={width:g}, h={height:g}")
    box = int(class_id), x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if keypoint_values and label_format.sigmas is not None:
        return box, parse_keypoints(keypoint_values, BOX_AREA_FRACTION * width * height, label_format.sigmas)
    return box, None
