"""Detecting a truncated file from its container's structure, in formats for which FFmpeg reports no error."""

import struct
import uuid
from pathlib import Path

_READ_BYTES = 1 << 17
"""More than the largest Ogg page or program stream packet."""
_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_ASF_BROADCAST_FLAG = 1


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether `path` ends early. Always False unless `format_name` is FFmpeg's asf, ogg or mpeg."""
    if format_name not in ("asf", "ogg", "mpeg") or not path.is_file():
        return False
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if format_name == "asf":
            return file_size < _read_asf_size(file.read(_READ_BYTES))
        file.seek(max(0, file_size - _READ_BYTES))
        tail = file.read()
    return _is_ogg_truncated(tail) if format_name == "ogg" else _is_program_stream_truncated(tail)


def _read_asf_size(header: bytes) -> int:
    """Return the declared file size, or 0 if there is none."""
    offset = header.find(_ASF_FILE_PROPERTIES)
    if offset < 0 or len(header) < offset + 92:
        return 0
    file_size, flags = struct.unpack_from("<40xQ40xI", header, offset)
    return 0 if flags & _ASF_BROADCAST_FLAG else int(file_size)


def _is_ogg_truncated(tail: bytes) -> bool:
    """Check the last page's length. Byte 26 holds its segment count, followed by each segment's size."""
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _is_program_stream_truncated(tail: bytes) -> bool:
    """Follow the packet lengths from the last pack header, which has 12 bytes in MPEG-1 and 14 or more in MPEG-2."""
    pack = tail[max(0, tail.rfind(b"\0\0\1\xba")) :]
    if len(pack) < 14:
        return True
    offset = 14 + (pack[13] & 7) if pack[4] >> 6 == 1 else 12
    while pack.startswith(b"\0\0\1", offset) and len(pack) >= offset + 6:
        offset += 6 + int.from_bytes(pack[offset + 4 : offset + 6], "big")
    return offset > len(pack)
