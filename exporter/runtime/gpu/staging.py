"""Packing a batch's frames and their letterbox records into one pinned buffer."""

from collections.abc import Sequence

import numpy as np

from exporter.core.boxes import Image
from exporter.core.letterbox import Letterbox
from exporter.runtime.gpu.cuda import Device, Memory
from exporter.runtime.gpu.frames import GpuFrame
from trt_plugins import launches

Frame = Image | GpuFrame
Upload = tuple[int, int, int]
"""Target, source and size."""


class StagingBuffer:
    def __init__(self, device: Device) -> None:
        self._pinned, self._uploaded = Memory(device, pinned=True), Memory(device)

    @property
    def allocation_count(self) -> int:
        return self._pinned.allocation_count + self._uploaded.allocation_count

    def pack_frames(self, frames: Sequence[Frame], letterboxes: Sequence[Letterbox], batch: int) -> Upload:
        """Pack `batch` letterbox records, then the frames, and return the copy that uploads them."""
        end = batch * launches.FRAME.itemsize
        size = _round_up_size(end + sum(frame.size for frame in frames if isinstance(frame, np.ndarray)))
        capacity = 1 << (size - 1).bit_length()
        source, target = self._pinned.reserve_bytes(capacity), self._uploaded.reserve_bytes(capacity)
        block = self._pinned.to_array()
        block[:end] = 0
        table = block[:end].view(launches.FRAME)
        for slot, (frame, letterbox) in enumerate(zip(frames, letterboxes, strict=True)):
            if isinstance(frame, GpuFrame):
                address, strides = frame.address, frame.strides
            else:
                packed = block[end : end + frame.size].reshape(frame.shape)
                np.copyto(packed, frame)
                address, strides = target + end, packed.strides
                end += frame.size
            table[slot] = launches.make_frame_record(
                address, strides, letterbox.source, letterbox.resized, letterbox.offset
            )
        return target, source, size


def _round_up_size(size: int) -> int:
    """Round up by at most an eighth, so that similar sizes share a CUDA graph, whose copy has a fixed size."""
    step = 1 << max(size.bit_length() - 4, 12)
    return -(-size // step) * step
