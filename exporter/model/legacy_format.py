"""The format of torch.save before PyTorch 1.6, which YOLOv5 v1.0 and v2.0 used.

Five pickles follow each other: a magic number, a protocol version, system information, the object, and the storage
keys. Then comes each storage in the order of the keys: its element count as int64, and its elements.
"""

import io
import pickletools
from collections.abc import Collection
from typing import Any

import numpy as np

from exporter.model.limits import MAX_VALUES, LimitExceededError
from exporter.model.unpickler import STORAGE_DTYPES, Array, check_pickle_size, decode_storage, load_pickle

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MAGIC_NUMBER_END = 32
"""An upper bound: the offset of the magic number depends on the pickle protocol."""
_PICKLE_COUNT = 5


def is_legacy_format(data: bytes) -> bool:
    return data.startswith(b"\x80") and _MAGIC_NUMBER in data[:_MAGIC_NUMBER_END]


def read_legacy_format(data: bytes, classes: Collection[str]) -> object:
    """Read the object as `read_pickle` does, executing nothing that it names. Raises `EOFError` if truncated."""
    stream = io.BytesIO(data)
    *_, object_pickle, keys_pickle = (_read_next_pickle(stream, data) for _ in range(_PICKLE_COUNT))
    storages: dict[str, tuple[str, int, Array]] = {}
    remaining_bytes = len(data) - stream.tell()

    def allocate_storage(key: str, kind: str, count: int) -> Array:
        """Allocate the array that tensors view. It is filled once every storage's dtype is known."""
        nonlocal remaining_bytes
        byte_count = int(count) * np.dtype(STORAGE_DTYPES[kind]).itemsize
        remaining_bytes -= 8 + byte_count
        if remaining_bytes < 0:
            raise EOFError
        storages[key] = kind, byte_count, np.zeros(count, decode_storage(b"", kind).dtype)
        return storages[key][2]

    content = load_pickle(object_pickle, classes, allocate_storage)
    keys: Any = load_pickle(keys_pickle, (), allocate_storage)
    if sorted(keys) != sorted(storages):
        raise ValueError("the storage keys differ from those of the tensors")
    for key in keys:
        kind, byte_count, values = storages[key]
        if int.from_bytes(stream.read(8), "little") != len(values):
            raise ValueError(f"storage {key} does not have {len(values)} elements")
        values[:] = decode_storage(stream.read(byte_count), kind)
    return content


def _read_next_pickle(stream: io.BytesIO, data: bytes) -> bytes:
    start = stream.tell()
    try:
        for opcode_count, _ in enumerate(pickletools.genops(stream)):
            if opcode_count > MAX_VALUES:
                raise LimitExceededError(f"it holds more than {MAX_VALUES:,} values")
    except ValueError:
        if stream.tell() < len(data):
            raise
        raise EOFError from None
    check_pickle_size(stream.tell() - start)
    return data[start : stream.tell()]
