"""Reading the TIFF and BigTIFF tags that OpenCV does not expose."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
NEW_SUBFILE_TYPE, BITS_PER_SAMPLE, PHOTOMETRIC, SAMPLES_PER_PIXEL = 254, 258, 262, 277
MAX_SAMPLE_VALUE, PLANAR_CONFIGURATION, SAMPLE_FORMAT = 281, 284, 339
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_OVERVIEW_OR_MASK = 0b101


def count_tiff_pages(file: BinaryIO) -> int:
    """Count the images in a TIFF file, without thumbnails, overviews and masks."""
    return sum(not tags.get(NEW_SUBFILE_TYPE, 0) & _OVERVIEW_OR_MASK for tags in iterate_tiff_tags(file))


def iterate_tiff_tags(file: BinaryIO) -> Iterator[dict[int, int]]:
    """Yield, for each image file directory, the first value of each integer tag. Stops at a malformed directory."""
    file.seek(0)
    signature = file.read(4)
    if signature not in SIGNATURES:
        return
    byte_order = "<" if signature.startswith(b"II") else ">"
    offset_format, count_format, offset_size = ("Q", "Q", 8) if b"+" in signature else ("I", "H", 4)
    entry = struct.Struct(f"{byte_order}HH{offset_format}{offset_size}s")

    def read_integer(format_code: str, offset: int) -> int:
        file.seek(offset)
        return int(struct.unpack(byte_order + format_code, file.read(struct.calcsize(byte_order + format_code)))[0])

    visited = {0}
    try:
        offset = read_integer(offset_format, offset_size)
        while offset not in visited:
            visited.add(offset)
            entries = file.read(entry.size * min(read_integer(count_format, offset), 0xFFFF))
            offset = read_integer(offset_format, file.tell())
            tags = {}
            for tag, value_type, count, field in entry.iter_unpack(entries):
                if format_code := _INTEGER_FORMATS.get(value_type):
                    is_inline = count * struct.calcsize(byte_order + format_code) <= offset_size
                    (value,) = struct.unpack_from(byte_order + (format_code if is_inline else offset_format), field)
                    tags[tag] = value if is_inline else read_integer(format_code, value)
            yield tags
    except (struct.error, OverflowError, ValueError):
        return  # the decoder reports the damage
