"""Read a checkpoint's pickle as plain data.

Nothing that the file names is imported or called. Each allowed name maps to a small function here, or to a
`PickledObject` record that only stores its arguments and state.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.model.limits import MAX_PICKLE_BYTES, LimitExceededError, check_structure

Array = NDArray[Any]

StorageReader = Callable[[str, str, int], Array]
"""Takes a storage's key, class name and element count, and returns its values."""

STORAGE_DTYPES = {
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.BFloat16Storage": "<u2",
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
}

# These occur in the training options and statistics. No part of the network is built from them.
_METADATA_CLASSES = {
    "_codecs.encode",
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    "torch.Size",
    "torch.device",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    *(f"{module}.{name}" for module in ("__builtin__", "builtins") for name in ("set", "frozenset", "bytes")),
}


class PickledObject:
    """An inert record of a pickled object: its qualified class name as `kind`, and its attributes as `state`."""

    kind = ""
    arguments: tuple[object, ...] = ()
    """Its constructor's arguments, or its state if that is a tuple. NumPy stores its bytes last in either."""

    def __new__(cls, *args: object, **kwargs: object) -> "PickledObject":
        record = super().__new__(cls)
        record.state, record.arguments = {}, args
        return record

    def __setstate__(self, state: object) -> None:
        self.state: dict[str, Any] = state if isinstance(state, dict) else {}
        if isinstance(state, tuple):
            self.arguments = state

    def _ignore_call(self, *args: object) -> None:
        """Accept container and factory operations, so that unpickling continues and finds every disallowed name."""

    __call__ = __setitem__ = append = extend = _ignore_call


def read_float(value: object) -> float | None:
    """Return a finite number stored as a Python number, or as a NumPy scalar or array of one float. Otherwise None."""
    if isinstance(value, PickledObject) and value.kind.startswith("numpy.") and value.arguments:
        data = value.arguments[-1]
        if isinstance(data, PickledObject) and data.arguments and isinstance(text := data.arguments[0], str):
            data = text.encode("latin1", errors="replace")  # protocol 2 stores bytes as _codecs.encode(text, "latin1")
        if isinstance(data, bytes) and len(data) in (4, 8):
            value = float(np.frombuffer(data, f"<f{len(data)}")[0])
    return value if isinstance(value, float) and math.isfinite(value) else None


class DisallowedClassError(Exception):
    """The pickle references globals that are not on the allow-list."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = sorted(names)


def read_pickle(archive: zipfile.ZipFile, entry: str, classes: Collection[str]) -> object:
    """Read `entry` with tensors as NumPy arrays, and instances of `classes` as `PickledObject` records."""

    def read_storage(key: str, kind: str, _count: int) -> Array:
        return decode_storage(archive.read(f"{entry.removesuffix('data.pkl')}data/{key}"), kind)

    check_pickle_size(archive.getinfo(entry).file_size)
    return load_pickle(archive.read(entry), classes, read_storage)


def check_pickle_size(byte_count: int) -> None:
    if byte_count > MAX_PICKLE_BYTES:
        raise LimitExceededError(f"its pickle has {byte_count:,} bytes, and the limit is {MAX_PICKLE_BYTES:,}")


def decode_storage(data: bytes, kind: str) -> Array:
    values = np.frombuffer(data, STORAGE_DTYPES[kind])
    return (values.astype("<u4") << 16).view("<f4") if kind == "torch.BFloat16Storage" else values


def load_pickle(data: bytes, classes: Collection[str], read_storage: StorageReader) -> object:
    """Unpickle `data` as `read_pickle` does. `read_storage` is called once per key."""
    check_structure(data)
    unpickler = _RestrictedUnpickler(data, classes, read_storage)
    try:
        return unpickler.load()
    finally:
        if unpickler.disallowed_names:
            raise DisallowedClassError(unpickler.disallowed_names)


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: Collection[str], read_storage: StorageReader) -> None:
        super().__init__(io.BytesIO(data))
        self.disallowed_names: set[str] = set()
        self._read_storage = read_storage
        self._allowed = {*classes, *STORAGE_DTYPES, *_METADATA_CLASSES}
        self._storages: dict[str, Array] = {}
        self._functions: dict[str, Callable[..., object]] = {
            "collections.OrderedDict": lambda: OrderedDict(),
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor.view(),
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor.view(),
            "dill._dill._load_type": lambda name: self.find_class("builtins", name),
            "__builtin__.getattr": self._check_bound_method,
            "builtins.getattr": self._check_bound_method,
        }

    def find_class(self, module: str, name: str) -> Any:
        """Return a new object on every call, so that a pickle cannot set attributes on shared state."""
        kind = f"{module.removeprefix('yolov5.')}.{name}"  # the packaged YOLOv5 has the same classes one level down
        if kind in self._functions:
            function = self._functions[kind]
            return lambda *args: function(*args)
        if kind not in self._allowed:
            self.disallowed_names.add(f"{module}.{name}")
        return type("Pickled", (PickledObject,), {"kind": kind})

    def persistent_load(self, pid: Any) -> object:
        if pid[0] == "module":  # the legacy format stores each class with its source text, which is ignored
            return pid[1]
        _, storage, key, _device, count, *view = pid
        if any(view):
            raise pickle.UnpicklingError("a storage is a view of another")
        if key not in self._storages:
            self._storages[key] = self._read_storage(key, storage.kind, count)
        return self._storages[key]

    def _check_bound_method(self, owner: object, name: str) -> None:
        """Allow only the stored forward methods: the variants for inference, and Detect's on a derived head."""
        is_detect_forward = name == "forward" and str(getattr(owner, "kind", None)).endswith(".Detect")
        if name not in ("forward_fuse", "forward_split", "fuseforward") and not is_detect_forward:
            self.disallowed_names.add(f"builtins.getattr(..., {name!r})")


class _Tensor(np.ndarray[Any, Any]):
    """An array whose memory layout the pickle cannot rewrite afterwards."""

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError("a tensor carries extra state")


def _rebuild_tensor(storage: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Array:
    """Return a view of `storage`. NumPy checks its bounds."""
    if min((offset, *shape, *strides)) < 0 or math.prod(shape) > max(storage.size, 1 << 24):
        raise pickle.UnpicklingError(
            f"a tensor with shape={shape}, strides={strides} and offset={offset} does not fit its storage"
        )
    item_size = storage.itemsize
    return _Tensor(
        shape, storage.dtype, storage.data, offset * item_size, tuple(stride * item_size for stride in strides)
    )
