"""The network stage, as the GPU pipeline sees it."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from exporter.core.boxes import Floats, Shape
from exporter.runtime.gpu.cuda import Stream, StreamOperation
from exporter.runtime.interfaces import Model


@dataclass(frozen=True)
class Tensor:
    """A dense array on the GPU, with the batch first."""

    address: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def read_image(self, stream: Stream, image: int, row_count: int | None = None) -> Floats:
        """Download one image's values, or only the first `row_count` entries of its first axis."""
        shape = self.shape[1:] if row_count is None else (row_count, *self.shape[2:])
        if row_count == 0:
            return np.empty(shape, np.float32)
        address = self.address + image * (self.nbytes // self.shape[0])
        return stream.read_array(address, shape, self.dtype).astype(np.float32, copy=False)


class Execution(Protocol):
    """A network with buffers of its own, on one stream."""

    def bind_shape(self, shape: Shape) -> tuple[Tensor, list[Tensor]]:
        """Return the input and the outputs for `shape`: those of its `OutputSpec`, or the four of built-in NMS."""

    def enqueue_inference(self) -> None: ...

    def capture_graph(self, operation: StreamOperation) -> StreamOperation | None:
        """Like `Stream.capture_graph`, after one inference at this shape. Return None if capture is unsupported."""


class Network(Model, Protocol):
    min_batch: int
    """Fewer images than this are filled up with blank ones."""

    def create_execution(self, stream: Stream) -> Execution: ...
