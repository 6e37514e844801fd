"""A checkpoint in PyTorch as the network stage, in FP32."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from exporter.core.boxes import Shape, Size
from exporter.core.head import Head
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.model.device import disable_tf32, open_torch_device
from exporter.runtime.cpu.pytorch import PyTorch
from exporter.runtime.gpu.cuda import CudaError, Stream, StreamOperation
from exporter.runtime.gpu.network import Tensor
from exporter.system.gpu import Gpu


class TorchNetwork:
    description = "PyTorch"
    min_batch = 1
    nms = None

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, imgsz: int | Size | None, batch: int | None
    ) -> None:
        self._device = device
        self.names, self.batch, self._head = checkpoint.names, batch or 1, checkpoint.head
        self.task, self.output_spec = checkpoint.head.task, checkpoint.head.output_spec
        self.num_classes: int | None = checkpoint.head.num_classes
        self.size = checkpoint.resolve_input_size(imgsz, batch)
        with _translate_cuda_errors():
            self._module = checkpoint.network.fuse_batch_norm().to(self._device)
            torch.cuda.synchronize(self._device)  # our streams do not wait for torch's

    def create_execution(self, stream: Stream) -> "_Execution":
        return _Execution(self._module, self._head, self._device, stream)


class _Execution:
    def __init__(self, module: torch.nn.Module, head: Head, device: torch.device, stream: Stream) -> None:
        self._module, self._head, self._device = module, head, device
        self._stream = torch.cuda.ExternalStream(stream.handle, device)  # type: ignore[no-untyped-call]
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def bind_shape(self, shape: Shape) -> tuple[Tensor, list[Tensor]]:
        head, size = self._head, shape[1:]
        self._last_graph = None
        with self._use_stream():
            self._input = torch.empty((shape[0], 3, *size), device=self._device)
            self._rows = torch.empty((shape[0], *head.get_output_shapes(size)[0]), device=self._device)
            self._decode = head.family.create_torch_decoder(head, size, self._device)
        return _describe_tensor(self._input), [_describe_tensor(self._rows)]

    def enqueue_inference(self) -> None:
        with self._use_stream(), disable_tf32():
            self._decode(self._module(self._input), self._rows)

    def capture_graph(self, operation: StreamOperation) -> StreamOperation:
        """Capture through torch, so that its allocator reserves the graph's memory."""
        self.enqueue_inference()  # cuDNN and cuBLAS set up once for each thread, and this may be a new one
        graph = torch.cuda.CUDAGraph()
        with self._use_stream():
            # One stream's graphs never run at once, so they share memory. A pool lasts as long as one of them does.
            graph.capture_begin(
                pool=self._last_graph.pool() if self._last_graph else None, capture_error_mode="relaxed"
            )
            try:
                operation()
            finally:
                graph.capture_end()
        self._last_graph = graph

        def launch_graph() -> None:
            with _translate_cuda_errors(), torch.cuda.stream(self._stream):
                graph.replay()

        return launch_graph

    @contextmanager
    def _use_stream(self) -> Iterator[None]:
        with _translate_cuda_errors(), torch.cuda.stream(self._stream), torch.no_grad():
            yield


def load_gpu_network(path: Path, gpu: Gpu, imgsz: int | Size | None, batch: int | None) -> TorchNetwork | PyTorch:
    """Return a host backend for a model that returns more than boxes, which is decoded on the host."""
    device, checkpoint = open_torch_device(gpu), load_checkpoint(path)
    if checkpoint.head.output_spec.has_only_boxes:
        return TorchNetwork(checkpoint, device, imgsz, batch)
    with _translate_cuda_errors():
        return PyTorch(checkpoint, imgsz, gpu)


def _describe_tensor(tensor: torch.Tensor) -> Tensor:
    return Tensor(tensor.data_ptr(), tuple(tensor.shape), "float32")


@contextmanager
def _translate_cuda_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CudaError(f"PyTorch failed on the GPU: {error}") from error
