"""Resizing and padding an image to the network's input size, and converting boxes between the two."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from exporter.core.boxes import Floats, Image, Size

PAD_VALUE = 114
DEFAULT_SIZE = 640


@dataclass(frozen=True)
class Letterbox:
    """The position of a source image on a gray canvas: `resized` pixels, starting at `offset` (top, left)."""

    source: Size
    canvas: Size
    resized: Size
    offset: Size
    gain: float

    @classmethod
    def from_sizes(cls, source: Size, canvas: Size) -> "Letterbox":
        """Scale `source` to fit `canvas` and center it. An odd pixel of padding goes to the right or bottom."""
        gain = min(canvas[0] / source[0], canvas[1] / source[1])
        height, width = (max(1, round(side * gain)) for side in source)
        return cls(source, canvas, (height, width), ((canvas[0] - height) // 2, (canvas[1] - width) // 2), gain)

    def fill_tensor(self, image: Image, tensor: Floats) -> None:
        """Fill `tensor`, [3, *canvas], with the letterboxed image as RGB from 0 to 1."""
        if self.resized != self.source:
            image = np.asarray(cv2.resize(image, self.resized[::-1], interpolation=cv2.INTER_LINEAR))
        top, left = self.offset
        bottom, right = top + self.resized[0], left + self.resized[1]
        for margin in (
            tensor[:, :top],
            tensor[:, bottom:],
            tensor[:, top:bottom, :left],
            tensor[:, top:bottom, right:],
        ):
            margin.fill(PAD_VALUE / 255)
        for plane, target in zip(reversed(cv2.split(image)), tensor, strict=True):
            np.divide(plane, np.float32(255), out=target[top:bottom, left:right])

    def to_canvas(self, xyxy: Floats) -> Floats:
        """Convert corner boxes from source pixels to canvas pixels."""
        return self.to_canvas_points(xyxy.reshape(-1, 2, 2)).reshape(xyxy.shape)

    def to_canvas_points(self, points: Floats) -> Floats:
        """Convert [..., xy] from source pixels to canvas pixels."""
        canvas_points: Floats = points * np.float32(self.gain) + np.array(self.offset[::-1], np.float32)
        return canvas_points

    def to_source(self, xyxy: Floats) -> Floats:
        """Convert corner boxes from canvas pixels to source pixels, clipped to the image."""
        return self.clip_points(self.to_source_points(xyxy.reshape(-1, 2, 2))).reshape(xyxy.shape)

    def to_source_points(self, points: Floats) -> Floats:
        """Convert [..., xy] from canvas pixels to source pixels."""
        source_points: Floats = (points - np.array(self.offset[::-1], np.float32)) / np.float32(self.gain)
        return source_points

    def clip_points(self, points: Floats) -> Floats:
        """Clip [..., xy] in source pixels to the image."""
        clipped: Floats = np.minimum(np.maximum(points, 0), np.array(self.source[::-1], np.float32))
        return clipped


def to_tensor(images: Sequence[Image], size: Size, batch: int | None = None) -> Floats:
    """Letterbox images into one input tensor. Slots of the batch beyond the images are black."""
    tensor = np.empty((batch or len(images), 3, *size), np.float32)
    tensor[len(images) :] = 0
    for image, slot in zip(images, tensor, strict=False):
        Letterbox.from_sizes((image.shape[0], image.shape[1]), size).fill_tensor(image, slot)
    return tensor


def round_size(size: int | Size, stride: int) -> Size:
    """Round `size` up to a multiple of `stride`."""
    height, width = to_size(size)
    return -(-height // stride) * stride, -(-width // stride) * stride


def to_size(size: int | Size) -> Size:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
