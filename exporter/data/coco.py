"""Converting COCO annotations to samples."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from exporter.core.boxes import Floats
from exporter.core.keypoints import BOX_AREA_FRACTION, KeypointLabel
from exporter.data.class_names import MAX_CLASSES, should_merge_classes
from exporter.data.coco_images import validate_image_size
from exporter.data.coco_schema import CocoAnnotation, CocoCategory, CocoFile, CocoImage
from exporter.data.labels import (
    COORDINATE_TOLERANCE,
    MAX_LABELS,
    LabeledBox,
    ObjectShape,
    Outline,
    Sample,
    parse_keypoints,
    to_sample,
)
from exporter.errors import InputError


def convert_coco(
    coco: CocoFile,
    path: Path,
    image_files: Sequence[Path],
    names: Sequence[str] | None,
    outlines: bool = False,
    keypoint_sigmas: Floats | None = None,
) -> tuple[list[Sample], tuple[str, ...]]:
    """Return the samples and class names of `coco`, which was read from `path` and whose images are `image_files`.

    Categories are matched to `names` by name. Without `names`, the classes are the categories in order of id.
    With `keypoint_sigmas`, one for each keypoint, the keypoints are kept.
    """
    categories = _index_categories(path, coco.categories)
    merges_classes = should_merge_classes(names, categories.values())
    names = tuple(dict.fromkeys(categories.values()) if names is None else names)
    class_ids = {name: class_id for class_id, name in reversed(list(enumerate(names)))}
    if merges_classes:
        class_ids = dict.fromkeys(categories.values(), 0)
    images = {image.id: image for image in coco.images}
    if len(images) < len(coco.images):
        raise InputError(f"{path}: two images have the same id")
    for index, (image, image_file) in enumerate(zip(coco.images, image_files, strict=True)):
        validate_image_size(image, image_file, f"{path}: images[{index}]")

    boxes: dict[tuple[int | str, bool], dict[LabeledBox, ObjectShape]] = defaultdict(dict)
    for index, annotation in enumerate(coco.annotations):
        context = f"{path}: annotations[{index}]"
        if annotation.image_id not in images or annotation.category_id not in categories:
            raise InputError(f"{context} refers to an image or a category that the file does not list")
        image, name = images[annotation.image_id], categories[annotation.category_id]
        if name not in class_ids:
            raise InputError(f"{context} is a {name!r}, which is not among {list(names)[:100]}")
        objects = boxes[image.id, bool(annotation.iscrowd)]
        outline = _parse_outline(annotation.segmentation, image.width, image.height) if outlines else None
        row = (class_ids[name], *_normalize_box(annotation.bbox, image, context))
        objects[row] = (
            outline if keypoint_sigmas is None else _parse_keypoint_label(annotation, image, keypoint_sigmas, context)
        )
        if len(objects) > MAX_LABELS:
            raise InputError(f"{path}: {image.file_name} has more than {MAX_LABELS:,} labels, the limit for one image")
    if 0 < max((max(annotation.bbox) for annotation in coco.annotations), default=0) <= 1 + COORDINATE_TOLERANCE:
        raise InputError(f"{path}: every bbox is within 0 to 1. Expected pixels, not fractions of the image")
    pairs = zip(images, image_files, strict=True)
    return [to_sample(image_file, boxes[key, False], boxes[key, True]) for key, image_file in pairs], names


def _index_categories(path: Path, categories: Sequence[CocoCategory]) -> dict[int, str]:
    """Return the category names by id, in order of id."""
    if len(categories) > MAX_CLASSES:
        raise InputError(f"{path}: it has {len(categories):,} categories, and the limit is {MAX_CLASSES:,}")
    names: dict[int, str] = {}
    for category in sorted(categories, key=lambda category: category.id):
        if names.setdefault(category.id, category.name) != category.name:
            raise InputError(f"{path}: category id {category.id} is both {names[category.id]!r} and {category.name!r}")
    return names


def _normalize_box(bbox: Sequence[float], image: CocoImage, context: str) -> tuple[float, float, float, float]:
    """Convert x, y, width, height in pixels to corners as fractions of `image`."""
    x, y, width, height = bbox
    if min(width, height) < 0:
        raise InputError(f"{context}: bbox={list(bbox)} has a negative size")
    corners = x / image.width, y / image.height, (x + width) / image.width, (y + height) / image.height
    if not all(-COORDINATE_TOLERANCE <= value <= 1 + COORDINATE_TOLERANCE for value in corners):
        raise InputError(
            f"{context}: bbox={list(bbox)} extends outside {image.file_name} (width={image.width:g}, "
            f"height={image.height:g}) by more than {COORDINATE_TOLERANCE:.0%}. Expected x, y, width, height in pixels"
        )
    return corners


def _parse_outline(text: msgspec.Raw, width: float, height: float) -> Outline:
    """Parse a `segmentation` field. Any value but a mask is ignored, since box-only tools write placeholders."""
    segmentation = msgspec.json.decode(text)
    if isinstance(segmentation, dict):
        return segmentation if segmentation.get("size") == [height, width] and segmentation.get("counts") else None
    try:
        polygons = [np.array(values, np.float32).reshape(-1, 2) for values in segmentation or ()]
    except (TypeError, ValueError):
        return None
    return [np.divide(polygon, [width, height], dtype=np.float32) for polygon in polygons if len(polygon) > 2]


def _parse_keypoint_label(
    annotation: CocoAnnotation, image: CocoImage, sigmas: Floats, context: str
) -> KeypointLabel | None:
    try:
        values = msgspec.json.decode(annotation.keypoints, type=list[float] | None)
        area = msgspec.json.decode(annotation.area, type=float | None)
        if not values:
            return None
        if len(values) != 3 * len(sigmas):
            raise ValueError(
                f"it has {len(values)} keypoint values, and the model's {len(sigmas)} keypoints need {3 * len(sigmas)}"
            )
        area = area or BOX_AREA_FRACTION * annotation.bbox[2] * annotation.bbox[3]
        points = np.reshape(values, (-1, 3)) / [image.width, image.height, 1]
        return parse_keypoints(points.ravel().tolist(), area / (image.width * image.height), sigmas)
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(f"{context}: {error}") from None
