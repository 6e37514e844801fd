"""Reading an AVIF file's rotation and mirroring (ISO/IEC 23008-12), which OpenCV ignores."""

import struct
from collections.abc import Iterator

from exporter.data.orientation import Orientation

_ROTATIONS = (
    Orientation(),
    Orientation(transpose=True, flip_vertical=True),
    Orientation(flip_horizontal=True, flip_vertical=True),
    Orientation(transpose=True, flip_horizontal=True),
)
"""Indexed by the number of 90-degree counterclockwise rotations."""


def read_avif_orientation(data: bytes) -> Orientation | None:
    """Return the primary item's `irot` and `imir` transform, or None if it has neither or the boxes are malformed."""
    try:
        properties = _read_primary_properties(memoryview(data))
        if b"irot" not in properties and b"imir" not in properties:
            return None
        transpose, horizontal, vertical = _ROTATIONS[properties.get(b"irot", b"\0")[0] & 3]
        mirror_axis = properties[b"imir"][0] & 1 if b"imir" in properties else None
    except (struct.error, LookupError):
        return None  # the decoder reports the damage
    return Orientation(transpose, horizontal != (mirror_axis == 1), vertical != (mirror_axis == 0))


def _read_primary_properties(data: memoryview) -> dict[bytes, memoryview]:
    meta = dict(_iterate_boxes(dict(_iterate_boxes(data))[b"meta"][4:]))
    primary_id = int.from_bytes(meta[b"pitm"][4:], "big")
    item_properties = dict(_iterate_boxes(meta[b"iprp"]))
    properties, associations = list(_iterate_boxes(item_properties[b"ipco"])), item_properties[b"ipma"]
    entry_header = struct.Struct(">IB" if associations[0] else ">HB")
    index_format, index_mask = ("H", 0x7FFF) if associations[3] & 1 else ("B", 0x7F)
    offset = 8
    while True:
        item_id, count = entry_header.unpack_from(associations, offset)
        indices = struct.Struct(f">{count}{index_format}")
        if item_id == primary_id:
            values = indices.unpack_from(associations, offset + entry_header.size)
            return dict(properties[(value & index_mask) - 1] for value in values if value & index_mask)
        offset += entry_header.size + indices.size


def _iterate_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and payload of each ISO BMFF box."""
    while len(data) >= 8:
        size, box_type = struct.unpack_from(">I4s", data)
        header_size = 8
        if size == 1:
            size, header_size = struct.unpack_from(">Q", data, 8)[0], 16
        size = max(size or len(data), header_size)
        yield box_type, data[header_size:size]
        data = data[size:]
