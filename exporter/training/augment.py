"""Augmentation of one training image: mosaic, affine, mixup, HSV and flips."""

import math

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Image, to_centers
from exporter.core.hyperparameters import Hyperparameters
from exporter.core.letterbox import PAD_VALUE
from exporter.data.labels import to_pixels
from exporter.training.image_cache import ImageCache

LabeledImage = tuple[Image, Floats]
"""An image and its boxes: rows of class, x1, y1, x2, y2 in pixels."""

_MIN_BOX_SIDE, _MIN_AREA_FRACTION, _MAX_ASPECT_RATIO = 2, 0.1, 100


def augment_sample(image_cache: ImageCache, index: int, hyp: Hyperparameters, rng: Generator) -> tuple[Image, Floats]:
    """Return an augmented square BGR image and its labels: rows of class and normalized cx, cy, w, h."""
    image_size = image_cache.image_size
    if rng.random() < hyp.mosaic:
        image, boxes = _apply_random_affine(_build_mosaic(image_cache, index, rng), image_size, hyp, rng)
        if rng.random() < hyp.mixup:
            mixup_image, mixup_boxes = _apply_random_affine(
                _build_mosaic(image_cache, int(rng.integers(len(image_cache))), rng), image_size, hyp, rng
            )
            mixup_ratio = rng.beta(32, 32)
            image, boxes = (
                np.asarray(cv2.addWeighted(image, mixup_ratio, mixup_image, 1 - mixup_ratio, 0)),
                np.vstack([boxes, mixup_boxes]),
            )
    else:
        image, boxes = _apply_random_affine(_load_labeled_image(image_cache, index), image_size, hyp, rng)
    image = _augment_hsv(image, hyp, rng)
    labels = np.column_stack([boxes[:, 0], to_centers(boxes[:, 1:]) / image_size])
    for probability, axis, column in ((hyp.flipud, 0, 2), (hyp.fliplr, 1, 1)):
        if rng.random() < probability:
            image, labels[:, column] = np.asarray(cv2.flip(image, axis)), 1 - labels[:, column]
    return image, labels


def _load_labeled_image(image_cache: ImageCache, index: int) -> LabeledImage:
    image, labels = image_cache[index], image_cache.samples[index].labels
    return image, np.column_stack([labels[:, 0], to_pixels(labels, (image.shape[0], image.shape[1]))])


def _build_mosaic(image_cache: ImageCache, index: int, rng: Generator) -> LabeledImage:
    """Tile image `index` and three random images around a random point of a canvas of twice the image size."""
    image_size = image_cache.image_size
    canvas, box_groups = np.full((2 * image_size, 2 * image_size, 3), PAD_VALUE, np.uint8), []
    x, y = rng.integers(image_size // 2, 3 * image_size // 2, 2).tolist()
    for quadrant, image_index in enumerate(rng.permutation([index, *rng.integers(len(image_cache), size=3)])):
        image, boxes = _load_labeled_image(image_cache, image_index)
        left, top = x if quadrant % 2 else x - image.shape[1], y if quadrant // 2 else y - image.shape[0]
        visible = image[max(0, -top) : 2 * image_size - top, max(0, -left) : 2 * image_size - left]
        canvas[max(0, top) :, max(0, left) :][: visible.shape[0], : visible.shape[1]] = visible
        box_groups.append(boxes + np.array([0, left, top, left, top], np.float32))
    boxes = np.vstack(box_groups)
    boxes[:, 1:] = boxes[:, 1:].clip(0, 2 * image_size)
    return canvas, boxes


def _apply_random_affine(
    labeled_image: LabeledImage, image_size: int, hyp: Hyperparameters, rng: Generator
) -> LabeledImage:
    """Scale, rotate and shear about the image center, then translate it to near the center of the result.

    Boxes that become too small, too thin or mostly clipped are dropped.
    """
    image, boxes = labeled_image
    scale, angle = rng.uniform(1 - hyp.scale, 1 + hyp.scale), math.radians(rng.uniform(-hyp.degrees, hyp.degrees))
    shear_x, shear_y = np.tan(np.radians(rng.uniform(-hyp.shear, hyp.shear, 2)))
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    linear = np.array([[1, shear_x], [shear_y, 1]]) @ rotation * scale
    translation = image_size * (0.5 + rng.uniform(-hyp.translate, hyp.translate, 2)) - linear @ image.shape[1::-1] / 2
    # Box coordinates refer to pixel corners, and OpenCV's to pixel centers.
    pixel_center_shift = translation + linear @ [0.5, 0.5] - 0.5
    warped = cv2.warpAffine(
        image, np.column_stack([linear, pixel_center_shift]), (image_size, image_size), borderValue=(PAD_VALUE,) * 3
    )

    corners = boxes[:, [1, 2, 3, 2, 1, 4, 3, 4]].reshape(-1, 4, 2) @ linear.T + translation
    top_left, bottom_right = corners.min(axis=1).clip(0, image_size), corners.max(axis=1).clip(0, image_size)
    is_valid = _is_valid_box(bottom_right - top_left, (boxes[:, 3:] - boxes[:, 1:3]) * scale)
    return np.asarray(warped), np.column_stack([boxes[:, 0], top_left, bottom_right])[is_valid].astype(np.float32)


def _is_valid_box(clipped_sizes: NDArray[np.floating], original_sizes: NDArray[np.floating]) -> NDArray[np.bool_]:
    short_sides, long_sides = clipped_sizes.min(axis=1), clipped_sizes.max(axis=1)
    is_valid: NDArray[np.bool_] = (short_sides > _MIN_BOX_SIDE) & (long_sides < _MAX_ASPECT_RATIO * short_sides)
    is_valid &= clipped_sizes.prod(axis=1) > _MIN_AREA_FRACTION * original_sizes.prod(axis=1)
    return is_valid


def _augment_hsv(image: Image, hyp: Hyperparameters, rng: Generator) -> Image:
    gains = np.array([hyp.hsv_h, hyp.hsv_s, hyp.hsv_v])
    if not gains.any():
        return image
    lookup_table = np.arange(256)[:, None] * (1 + gains * rng.uniform(-1, 1, 3))
    lookup_table[:, 0] %= 180
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), lookup_table.clip(0, 255).astype(np.uint8)[None])
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR))
