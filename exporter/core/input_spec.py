"""How an image becomes a model's input: letterboxed or, for a classifier, cropped and normalized."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Image, Size
from exporter.core.letterbox import PAD_VALUE, to_tensor

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""ITU-R BT.601, as in OpenCV and Pillow. They sum to 1, so a grayscale image keeps its values."""
GRAYSCALE_NOTE = "The network has 1 input channel, so RGB input is converted to grayscale: {} R + {} G + {} B".format(
    *LUMA_WEIGHTS
)
Triple = tuple[float, float, float]


@dataclass(frozen=True)
class InputSpec:
    layout: str = "NCHW"
    channels: str = "RGB"
    divide_by: int = 255
    resize: str = "bilinear"
    """Or "antialiased", which is Pillow's bilinear filter, for the central square."""
    padding: str = "centred"
    """Or "none", where the central square is stretched over the input."""
    pad_value: int = PAD_VALUE
    mean: Triple = (0, 0, 0)
    deviation: Triple = (1, 1, 1)
    dtype: str = "float32"
    """Or "uint8", where the input is OpenCV's array, and the graph applies `divide_by`, `mean` and `deviation`."""

    @property
    def min_value(self) -> float:
        """The lowest value that `make_tensor` can give."""
        return min(-mean / deviation for mean, deviation in zip(self.mean, self.deviation, strict=True))

    def to_uint8_input(self) -> "InputSpec":
        return replace(self, layout="NHWC", channels="BGR", dtype="uint8")

    def to_float_input(self) -> "InputSpec":
        """Return the input of the network's first layer, which is what `make_tensor` makes."""
        return replace(self, layout="NCHW", channels="RGB", dtype="float32")

    def make_input(self, images: Sequence[Image], size: Size) -> NDArray[Any]:
        """Return the array that a file with this input takes."""
        if self.dtype == "float32":
            return self.make_tensor(images, size)
        fractions = replace(self, mean=(0, 0, 0), deviation=(1, 1, 1)).make_tensor(images, size)
        return np.rint(fractions[:, ::-1].transpose(0, 2, 3, 1) * self.divide_by).astype(np.uint8, order="C")

    def make_tensor(self, images: Sequence[Image], size: Size, batch: int | None = None) -> Floats:
        if self.padding != "none":
            return to_tensor(images, size, batch)
        crop_image = _crop_antialiased if self.resize == "antialiased" else _crop_bilinear
        squares = [crop_image(image, size) for image in images]
        mean, deviation = np.array([self.mean, self.deviation], np.float32)[..., None, None]
        normalized: Floats = (to_tensor(squares, size, batch) - mean) / deviation
        return normalized


LETTERBOX = InputSpec()
IMAGENET = InputSpec(padding="none", mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))
ANTIALIASED_CROP = InputSpec(resize="antialiased", padding="none")


def get_central_square(size: Size) -> tuple[int, int, int, int]:
    """Return the corners of the largest centered square in an image of `size`."""
    height, width = size
    side = min(height, width)
    left, top = (width - side) // 2, (height - side) // 2
    return left, top, left + side, top + side


def _crop_bilinear(image: Image, size: Size) -> Image:
    left, top, right, bottom = get_central_square((image.shape[0], image.shape[1]))
    return np.asarray(cv2.resize(image[top:bottom, left:right], size[::-1]), np.uint8)


def _crop_antialiased(image: Image, size: Size) -> Image:
    """Resize the short side to a square `size`, and take the center. Any other `size` takes the whole image.

    The long side is rounded down and the crop starts on a whole pixel, as in torchvision's Resize and CenterCrop.
    """
    import PIL.Image

    source_sides = np.array(image.shape[1::-1])
    resized_sides = size[0] * source_sides // source_sides.min() if size[0] == size[1] else np.array(size[::-1])
    start = np.round((resized_sides - size[::-1]) / 2)
    box = (np.array([start, start + size[::-1]]) * source_sides / resized_sides).ravel().tolist()
    return np.asarray(PIL.Image.fromarray(image).resize(size[::-1], PIL.Image.Resampling.BILINEAR, tuple(box)))
