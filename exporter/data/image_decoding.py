"""Decoding an image file's bytes to upright 8-bit BGR. The format is identified by content, not by file name."""

import io
import re
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from exporter import MAX_PIXELS
from exporter.core.boxes import Image
from exporter.data import jpeg, tiff
from exporter.data.avif import read_avif_orientation
from exporter.data.bit_depth import convert_to_uint8
from exporter.data.orientation import apply_orientation
from exporter.errors import InputError, PixelLimitError

_NETPBM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*[\r\n])+(\d{1,9})){3}")
_JPEG_2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_JPEG_2000_PRECISION = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)
_WHITE_IS_ZERO, _CMYK, _SEPARATE_PLANES, _FLOAT = 0, 5, 2, 3
_COLOR_ANY_DEPTH = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
_MIN_16_BIT_PEAK = 65
"""The top 8 bits of a 14-bit sample round to at most 64."""


def decode_image(data: bytes, path: object) -> Image:
    """Decode the first page or frame of `data` to upright 8-bit BGR.

    Raises InputError, which starts with `path`, if it cannot be decoded.
    """
    try:
        image = _decode_by_format(data, path) if data else None
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in error.err:
            raise PixelLimitError(
                f"{path}: too large; the limit is {MAX_PIXELS:,} pixels. Split it into tiles"
            ) from error
        raise InputError(f"{path}: cannot be decoded ({error.err})") from error
    if image is None:
        raise InputError(f"{path}: cannot be decoded; it is damaged, or not an image")
    return image


def _decode_by_format(data: bytes, path: object) -> Image | None:
    if data.startswith(jpeg.SIGNATURE):
        return jpeg.decode_jpeg(data, partial(_decode_samples, flags=cv2.IMREAD_COLOR))
    if data[4:8] == b"ftyp":
        return _decode_avif(data)
    if data.startswith(tiff.SIGNATURES):
        return _decode_tiff(data, path)
    samples = _decode_samples(data, _COLOR_ANY_DEPTH)
    return None if samples is None else convert_to_uint8(samples, path, _read_max_value(data))


def _decode_samples(data: bytes, flags: int) -> NDArray[Any] | None:
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def _read_max_value(data: bytes) -> int | None:
    """Return the white level of the decoded samples, if the header declares one."""
    if match := _NETPBM_HEADER.match(data):
        is_ascii, max_value = match[1] in b"23", int(match[2])
        return 255 if is_ascii and max_value < 255 else max_value  # OpenCV has already scaled that case
    if data.startswith(_JPEG_2000_SIGNATURES) and (match := _JPEG_2000_PRECISION.search(data)):
        bit_depth = (match[1][0] & 0x7F) + 1
        return (1 << bit_depth) - 1 if bit_depth < 16 else None
    return None


def _decode_avif(data: bytes) -> Image | None:
    orientation = read_avif_orientation(data)
    if orientation is None:
        return _decode_samples(data, cv2.IMREAD_COLOR)
    image = _decode_samples(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)  # EXIF may repeat the rotation
    return None if image is None else apply_orientation(image, orientation)


def _decode_tiff(data: bytes, path: object) -> Image | None:
    tags = next(tiff.iterate_tiff_tags(io.BytesIO(data)), {})
    bit_depth, channel_count = tags.get(tiff.BITS_PER_SAMPLE, 1), tags.get(tiff.SAMPLES_PER_PIXEL, 1)
    if bit_depth <= 8 and channel_count <= 4:
        return _decode_samples(data, cv2.IMREAD_COLOR)
    if layout := _find_unsupported_layout(tags, bit_depth, channel_count):
        # libtiff can still return the top 8 bits of some layouts, which suffices for samples that use all 16.
        image = _decode_samples(data, cv2.IMREAD_COLOR) if bit_depth == 16 else None
        if image is None or image.max() < _MIN_16_BIT_PEAK:
            raise InputError(
                f"{path}: {bit_depth}-bit TIFF with {layout} is not supported. Save it as interleaved RGB or gray, "
                "with 8- or 16-bit integers or 32-bit floats"
            )
        return image
    # Only IMREAD_UNCHANGED reads every wider format, but it mixes 16-bit bands that are tagged as gray, as GDAL's are.
    samples = _decode_samples(data, _COLOR_ANY_DEPTH if bit_depth <= 16 else cv2.IMREAD_UNCHANGED)
    if samples is None:
        return None
    max_value = None
    if bit_depth < 16:  # OpenCV shifts packed samples to 16 bits
        max_value = 65535
    elif samples.dtype == np.uint16 and 1 < tags.get(tiff.MAX_SAMPLE_VALUE, 0) < 65535:
        max_value = tags[tiff.MAX_SAMPLE_VALUE]
    image = convert_to_uint8(samples[..., :3] if samples.ndim == 3 else samples, path, max_value)
    if tags.get(tiff.PHOTOMETRIC) == _WHITE_IS_ZERO:
        image = ~image
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)) if image.ndim == 2 else image


def _find_unsupported_layout(tags: dict[int, int], bit_depth: int, channel_count: int) -> str | None:
    """Describe what keeps OpenCV from reading the samples at their full depth, if anything does."""
    if channel_count not in (1, 3, 4):
        return f"{channel_count} channels"
    if channel_count > 1 and tags.get(tiff.PLANAR_CONFIGURATION) == _SEPARATE_PLANES:
        return "separate color planes"
    if tags.get(tiff.PHOTOMETRIC) == _CMYK:
        return "CMYK colors"
    if bit_depth == 16 and tags.get(tiff.SAMPLE_FORMAT) == _FLOAT:
        return "float samples"
    return None
