"""Distinguishing a complete JPEG stream from a truncated one, whether or not it has an end-of-image (EOI) marker."""

import re
from collections.abc import Callable

import numpy as np

from exporter.core.boxes import Image

SIGNATURE = b"\xff\xd8\xff"
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_EOI, _SOS, _PROGRESSIVE_SOF, _SEQUENTIAL_SOFS = 0xD9, 0xDA, (0xC2, 0xCA), (0xC0, 0xC1, 0xC9)
_MISSING_BLOCK_VALUE = 128
"""What libjpeg decodes for blocks that lie beyond a premature EOI marker."""


def decode_jpeg(data: bytes, decode: Callable[[bytes], Image | None]) -> Image | None:
    """Return `decode(data)`, supplying a missing EOI marker. Return None if pixel data is missing."""
    image = decode(data)
    if image is not None and not _has_missing_block_corner(image):
        return image
    stream, scan_count, has_all_scans = _parse_stream(data)
    if not has_all_scans:
        return image
    # A complete stream decodes to the same pixels whatever follows it. A truncated one consumes the padding.
    first, second = (decode(stream + _make_padding(fill, scan_count)) for fill in (b"\x00", b"\xa5"))
    return first if first is not None and second is not None and np.array_equal(first, second) else None


def _has_missing_block_corner(image: Image) -> bool:
    """Check all four corners, since the EXIF orientation determines which one holds the last block."""
    return any(image[y, x].tolist() == [_MISSING_BLOCK_VALUE] * 3 for y in (0, -1) for x in (0, -1))


def _make_padding(fill: bytes, scan_count: int) -> bytes:
    if scan_count == 1:  # libjpeg needs no EOI marker here, and would print a warning about the bytes before one
        return fill * 1024
    restart_intervals = (fill * 128 + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))
    return b"".join(restart_intervals) + bytes([0xFF, _EOI])


def _parse_stream(data: bytes) -> tuple[bytes, int, bool]:
    """Return the bytes before the EOI marker, the number of scans, and whether they cover every coefficient."""
    offset, scan_count, is_progressive = 2, 0, False
    pending: set[tuple[int, int]] = set()
    while (match := _MARKER.search(data, offset)) and (marker := match[1][0]) != _EOI:
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2], "big")
        segment = data[match.end() + 2 : offset]
        if offset > len(data):
            break
        if marker in (*_PROGRESSIVE_SOF, *_SEQUENTIAL_SOFS):
            is_progressive = marker in _PROGRESSIVE_SOF
            pending = {(component, index) for component in segment[6::3] for index in range(64)}
        elif marker == _SOS and len(segment) >= 6:
            scan_count += 1
            first, last, approximation = segment[-3:] if is_progressive else (0, 63, 0)
            if not approximation & 0x0F:  # this scan holds the least significant bit
                pending -= {(component, index) for component in segment[1:-3:2] for index in range(first, last + 1)}
    stream = data[: match.start()] if match else data
    return stream.rstrip(b"\xff"), scan_count, scan_count > 0 and not pending
