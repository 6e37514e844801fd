"""Limits on image size, batch size and output size, checked before anything of that size is allocated."""

import math
import os
import sys
from numbers import Integral

from exporter.core.boxes import Shape, Size, format_shape
from exporter.core.head import Head
from exporter.core.letterbox import to_size
from exporter.errors import InputError

MAX_IMAGE_PIXELS = 8192 * 8192
MAX_BATCH_SIZE = 4096
MAX_BATCH_PIXELS = 1 << 29
"""With three channels, the input stays below 2^31 elements."""
MAX_IMAGE_OUTPUT_VALUES = 1 << 28
MAX_BATCH_OUTPUT_VALUES = 1 << 31
_BYTES_PER_VALUE = 4
_OUTPUT_COPY_COUNT = 3
"""A dense decode holds at least the logits, the rows of each level, and their concatenation."""


def check_input_shape(imgsz: int | Size | None, batch_size: int | None = None, source: object = None) -> None:
    """Raise `InputError` if a value is not a positive integer or exceeds its limit. None is not checked.

    `source` is the file or the option that states the values, for the message.
    """
    prefix = "" if source is None else f"{source}: "
    height, width = to_size(1 if imgsz is None else imgsz)
    batch_size = 1 if batch_size is None else batch_size
    for name, value in (("imgsz", height), ("imgsz", width), ("batch_size", batch_size)):
        if not isinstance(value, Integral) or value < 1:
            raise InputError(f"{prefix}{name} must be an integer >= 1, got {value!r}")
    pixel_count = int(height) * int(width)
    if pixel_count > MAX_IMAGE_PIXELS:
        raise InputError(
            f"{prefix}imgsz {height}x{width} has {pixel_count:,} pixels, and the limit is {MAX_IMAGE_PIXELS:,}"
        )
    if batch_size > MAX_BATCH_SIZE:
        raise InputError(f"{prefix}batch_size is {batch_size}, and the limit is {MAX_BATCH_SIZE}")
    if batch_size * pixel_count > MAX_BATCH_PIXELS:
        raise InputError(
            f"{prefix}batch_size {batch_size} at imgsz {height}x{width} has {batch_size * pixel_count:,} pixels, "
            f"and the limit is {MAX_BATCH_PIXELS:,}"
        )


def check_model_shape(head: Head, shape: Shape, source: object = None) -> None:
    """Like `check_input_shape`, and also limit the output of `head` for an input of `shape`."""
    check_input_shape(shape[1:], shape[0], source)
    description = f"a head with {head.num_classes:,} classes"
    check_output_size(
        _count_output_values(head, shape[1:]), shape, description if source is None else f"{source}: {description}"
    )


def check_output_size(values_per_image: int, shape: Shape, description: str) -> None:
    """Raise `InputError` if the output of `description` for an input of `shape` exceeds the limits."""
    for batch_size, limit in ((1, MAX_IMAGE_OUTPUT_VALUES), (shape[0], MAX_BATCH_OUTPUT_VALUES)):
        if (value_count := batch_size * values_per_image) > limit:
            flags = "--imgsz" if batch_size == 1 else "--batch-size or --imgsz"
            raise InputError(
                f"{description} gives {value_count:,} output values at input shape "
                f"{format_shape((batch_size, *shape[1:]))}, and the limit is {limit:,}. Use a smaller {flags}"
            )


def check_host_memory(head: Head, shape: Shape) -> None:
    """Raise `InputError` if a lower bound on the memory of one forward pass on the CPU exceeds what there is."""
    values_per_image = 3 * shape[1] * shape[2] + _OUTPUT_COPY_COUNT * _count_output_values(head, shape[1:])
    required_bytes, available_bytes = _BYTES_PER_VALUE * shape[0] * values_per_image, get_memory_limit()
    if available_bytes is not None and required_bytes > available_bytes:
        raise InputError(
            f"{head.num_classes:,} classes at input shape {format_shape(shape)} need at least "
            f"{required_bytes / 1e9:.1f} GB of memory, and the limit of this process is "
            f"{available_bytes / 1e9:.1f} GB. Use a smaller --batch-size or --imgsz"
        )


def get_memory_limit() -> int | None:
    """Return the smaller of physical memory and the address space limit in bytes, or None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    address_space_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    return physical_bytes if address_space_bytes == resource.RLIM_INFINITY else min(physical_bytes, address_space_bytes)


def _count_output_values(head: Head, size: Size) -> int:
    return sum(map(math.prod, head.get_output_shapes(size)))
