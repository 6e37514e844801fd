"""Frames that are already on the GPU."""

import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from exporter.errors import InputError
from exporter.runtime.gpu.cuda import Memory, Stream

_MAX_POOLED_BUFFERS = 64


@dataclass(frozen=True, eq=False)
class GpuFrame:
    """Height x width x 3 bytes in BGR order, with any strides."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class FrameImporter:
    """Imports frames through DLPack. Each is copied on the GPU, since a decoder reuses its surfaces."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._buffer_pool: deque[Memory] = deque(maxlen=_MAX_POOLED_BUFFERS)

    def import_frame(self, array: Any) -> GpuFrame:
        """Call it on the thread that made `array`: the copy is ordered after that thread's current stream."""
        from cuda.core.utils import StridedMemoryView

        device = self._stream.device
        try:
            view = StridedMemoryView.from_dlpack(array, stream_ptr=self._stream.handle)
        except (BufferError, RuntimeError) as error:
            raise InputError(f"the frame cannot be shared through DLPack: {error}") from error
        shape = tuple(view.shape)
        if view.dtype != np.uint8 or shape[2:] != (3,) or 0 in shape:
            raise InputError(f"a frame is a uint8 array of height x width x 3 in BGR order, not {view.dtype} {shape}")
        if view.device_id != device.gpu.index:
            raise InputError(f"the frame is on GPU {view.device_id}, and the model on GPU {device.gpu.index}")
        strides = tuple(view.strides or (3 * shape[1], 3, 1))
        extents = [stride * (length - 1) for stride, length in zip(strides, shape, strict=True)]
        start_offset, size = -sum(min(extent, 0) for extent in extents), sum(map(abs, extents)) + 1

        memory = Memory(device)
        with suppress(IndexError):
            memory = self._buffer_pool.pop()
        self._stream.copy_memory(memory.reserve_bytes(size), view.ptr - start_offset, size)
        self._stream.synchronize_stream()
        frame = GpuFrame(memory.address + start_offset, shape, strides)
        weakref.finalize(frame, self._buffer_pool.append, memory)
        return frame
