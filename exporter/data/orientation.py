"""The eight orientations of an image or a video frame."""

from typing import NamedTuple

import cv2
import numpy as np

from exporter.core.boxes import Image


class Orientation(NamedTuple):
    """The operations that make stored pixels upright, in the order that they are applied."""

    transpose: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False


def apply_orientation(image: Image, orientation: Orientation) -> Image:
    """Return `image` upright and contiguous."""
    transpose, horizontal, vertical = orientation
    if transpose:
        image = np.asarray(cv2.transpose(image))
    if horizontal or vertical:
        image = np.asarray(cv2.flip(image, -1 if horizontal and vertical else int(horizontal)))
    return np.ascontiguousarray(image)
