"""Converting an image that a program holds in memory to upright 8-bit BGR."""

import sys
from typing import Any

import cv2
import numpy as np

from exporter.core.boxes import Image
from exporter.data.bit_depth import convert_to_uint8
from exporter.data.image_decoding import decode_image
from exporter.errors import InputError

_CONVERSIONS = {(): cv2.COLOR_GRAY2BGR, (1,): cv2.COLOR_GRAY2BGR, (4,): cv2.COLOR_BGRA2BGR}
"""By the shape after height and width."""
_EXPECTED_TYPES = (
    "a path, encoded bytes, a PIL image, or a uint8 array of height x width x 3 in BGR order (or gray, or BGRA)"
)


def convert_image(item: Any) -> Image:
    """Return a BGR array as it is, and any other kind as a new one. Alpha is dropped."""
    if isinstance(item, bytes | bytearray | memoryview):
        return decode_image(bytes(item), "the encoded image")
    if "PIL.Image" in sys.modules and isinstance(item, sys.modules["PIL.Image"].Image):
        return _convert_pil_image(item)
    if not isinstance(item, np.ndarray):
        raise InputError(f"image must be {_EXPECTED_TYPES}, not {type(item).__name__}")
    is_channels_first = item.ndim == 3 and item.shape[0] == 3 and item.shape[2] not in (1, 3, 4)
    if item.dtype == np.uint8 and item.size and item.ndim >= 2:
        if item.shape[2:] == (3,):
            return item
        if item.shape[2:] in _CONVERSIONS:
            return np.asarray(cv2.cvtColor(np.ascontiguousarray(item), _CONVERSIONS[item.shape[2:]]))
    advice = ". Move the channels last with transpose(1, 2, 0)" if is_channels_first else ""
    if item.dtype.kind == "f":
        advice += ". Scale the values to 0 to 255 and convert them to uint8"
    raise InputError(f"image must be {_EXPECTED_TYPES}, not {item.dtype} {item.shape}{advice}")


def _convert_pil_image(image: Any) -> Image:
    import PIL.ImageOps

    try:
        image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # Pillow would clip such values to 255
            samples = np.asarray(image)
            return convert_image(convert_to_uint8(samples.astype(samples.dtype.newbyteorder("=")), "the PIL image"))
        return convert_image(np.ascontiguousarray(np.asarray(image.convert("RGB"))[..., ::-1]))
    except (OSError, ValueError) as error:
        raise InputError(f"the PIL image cannot be read ({error})") from error
