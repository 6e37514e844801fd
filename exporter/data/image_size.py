"""Reading an image's size from its header, without decoding its pixels."""

import io
import os
import struct
from pathlib import Path
from typing import BinaryIO

from exporter.core.boxes import Size
from exporter.data import jpeg, tiff

_PNG_SIGNATURE, _EXIF_PREFIX = b"\x89PNG\r\n\x1a\n", b"Exif\0\0"
_JPEG_APP1, _JPEG_SOS, _JPEG_SOFS = 0xE1, 0xDA, set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WIDTH_TAG, _HEIGHT_TAG, _ORIENTATION_TAG = 256, 257, 274
_TRANSPOSING_ORIENTATIONS = range(5, 9)
_MAX_EXIF_BYTES, _MAX_JPEG_SEGMENTS = 1 << 20, 1000


def read_header_size(path: Path) -> tuple[Size, bool] | None:
    """Return the upright (height, width) of a JPEG, PNG or TIFF file, and whether its orientation swaps the two.

    Returns None for another format, and for a header that cannot be read.
    """
    try:
        with path.open("rb") as file:
            signature = file.read(len(_PNG_SIGNATURE))
            if signature.startswith(jpeg.SIGNATURE):
                (height, width), tags = _read_jpeg_header(file)
            elif signature == _PNG_SIGNATURE:
                (height, width), tags = _read_png_header(file)
            else:
                tags = _read_tags(file)
                height, width = tags[_HEIGHT_TAG], tags[_WIDTH_TAG]
    except (OSError, KeyError, ValueError, struct.error):
        return None
    is_transposed = tags.get(_ORIENTATION_TAG) in _TRANSPOSING_ORIENTATIONS
    return (width, height) if is_transposed else (height, width), is_transposed


def _read_tags(file: BinaryIO) -> dict[int, int]:
    return next(tiff.iterate_tiff_tags(file), {})


def _read_jpeg_header(file: BinaryIO) -> tuple[Size, dict[int, int]]:
    file.seek(2)
    size, exif = None, b""
    for _ in range(_MAX_JPEG_SEGMENTS):
        prefix, marker, length = struct.unpack(">BBH", file.read(4))
        if prefix != 0xFF or marker == 0xFF or length < 2:
            break
        if marker == _JPEG_SOS and size:
            return size, _read_tags(io.BytesIO(exif))
        segment = file.read(length - 2)
        if marker in _JPEG_SOFS:
            size = struct.unpack_from(">xHH", segment)
        elif marker == _JPEG_APP1 and segment.startswith(_EXIF_PREFIX):
            exif = exif or segment.removeprefix(_EXIF_PREFIX)
    raise ValueError("no JPEG frame header")


def _read_png_header(file: BinaryIO) -> tuple[Size, dict[int, int]]:
    width, height = struct.unpack(">8xII9x", file.read(25))
    while True:
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type in (b"eXIf", b"IEND") or not chunk_type.isalpha():
            return (height, width), _read_tags(io.BytesIO(file.read(min(length, _MAX_EXIF_BYTES))))
        file.seek(length + 4, os.SEEK_CUR)
