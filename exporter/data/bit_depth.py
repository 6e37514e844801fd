"""Converting samples of more than 8 bits to uint8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Image
from exporter.errors import InputError

_MAX_VALUES = [(1 << bit_depth) - 1 for bit_depth in (8, 10, 12, 14, 16)]
_UINT16_MAX = 65535
_FLOAT_TOLERANCE = 0.25
"""The fraction of their range by which resampling or sharpening may leave float samples outside it."""
_MIN_FLOAT_PEAK = 16
"""A float maximum between 1 and this is neither normalized nor plausibly on a scale of 0 to 255."""


def convert_to_uint8(samples: NDArray[Any], name: object, max_value: int | None = None) -> Image:
    """Scale `samples` to 0-255. `max_value` is the white level that the file declares; if None, it is inferred.

    Raises InputError, which starts with `name`, if the samples fit no known range.
    """
    if samples.dtype == np.uint8 and max_value in (None, 255):
        return samples
    if max_value is None:
        max_value = _infer_max_value(samples, name)
    samples = samples.clip(0, min(max_value, np.iinfo(samples.dtype).max) if samples.dtype.kind != "f" else max_value)
    if samples.dtype.kind != "f" and max_value >= 255 and (max_value + 1).bit_count() == 1:
        return np.asarray(samples >> (max_value.bit_length() - 8), np.uint8)  # inverts both shifting and rescaling
    return np.asarray(np.rint(samples * np.float32(255 / max_value)), np.uint8)


def _infer_max_value(samples: NDArray[Any], name: object) -> int:
    """Return the white level of the smallest standard range that holds the samples."""
    if samples.dtype == np.uint16:
        if not (samples % 257).any() or not (samples % 256).any():  # converted from 8 bits, however dark
            return _UINT16_MAX
        peak = int(samples.max(initial=0, where=samples != _UINT16_MAX))  # 65535 also marks dead or missing pixels
        return next(max_value for max_value in _MAX_VALUES if peak <= max_value)
    minimum, maximum = float(samples.min()), float(samples.max())
    max_values, tolerance = _MAX_VALUES, 0.0
    if samples.dtype.kind == "f":
        tolerance = _FLOAT_TOLERANCE
        if maximum < _MIN_FLOAT_PEAK:
            max_values = [1]
    for max_value in max_values:
        if maximum <= max_value * (1 + tolerance) and minimum >= -tolerance * max(maximum, 1):
            return max_value
    raise InputError(
        f"{name}: {samples.dtype} samples range from {minimum:g} to {maximum:g}; expected finite values from 0 to 1, "
        "or from 0 to the maximum of 8 to 16 bits. Rescale the image to one of these ranges"
    )
