"""The stages of one batch on the GPU: upload, letterbox, network, NMS and download, as one CUDA graph."""

import logging
import time
from collections.abc import Sequence
from functools import partial

from exporter.core.boxes import Floats, Shape
from exporter.core.letterbox import PAD_VALUE, Letterbox
from exporter.core.nms import Thresholds
from exporter.runtime.gpu.cuda import CudaError, Device, Stream, StreamOperation
from exporter.runtime.gpu.network import Network, Tensor
from exporter.runtime.gpu.nms_stage import NmsStage, StageResult
from exporter.runtime.gpu.row_stages import get_stage_type
from exporter.runtime.gpu.staging import Frame, StagingBuffer, Upload
from trt_plugins import launches

_log = logging.getLogger(__name__)


class StreamContext:
    """A stream with the buffers and graphs of one batch, for one thread at a time.

    The first batch of a shape runs step by step, because TensorRT and cuDNN finish setting up in it, which a graph
    cannot hold. A graph is tied to the execution's state, so a change of shape drops them all.
    """

    def __init__(self, device: Device, network: Network) -> None:
        self._stream, self._network = Stream(device), network
        with device.lock:
            self._execution = network.create_execution(self._stream)
        self._staging, self._nms_stage = StagingBuffer(device), NmsStage(self._stream, network.output_spec)
        self._bound_settings: tuple[Shape, Thresholds] | None = None
        self._input = Tensor(0, (), "")
        self._outputs: list[Tensor] = []
        self._upload: Upload = (0, 0, 0)
        self._allocation_count = 0
        self._graphs: dict[tuple[int, tuple[str, ...]], StreamOperation] = {}
        self._is_warm, self._is_capturable = False, True

    def detect_frames(
        self, frames: Sequence[Frame], letterboxes: Sequence[Letterbox], thresholds: Thresholds
    ) -> Sequence[StageResult]:
        """Run every stage, and return the result of `NmsStage.read_results`."""
        self._stage_frames(frames, letterboxes, thresholds)
        self._run_stages("upload", "letterbox", "network", "NMS", "download")
        return self._nms_stage.read_results(len(frames), letterboxes[0].canvas)

    def time_stages(
        self, frames: Sequence[Frame], letterboxes: Sequence[Letterbox], thresholds: Thresholds
    ) -> dict[str, float]:
        """Return the seconds of each stage. Each is a separate graph here, with its own launch and synchronization."""
        self.detect_frames(frames, letterboxes, thresholds)
        steps: dict[str, StreamOperation] = {"pack": partial(self._stage_frames, frames, letterboxes, thresholds)}
        steps |= {stage: partial(self._run_stages, stage) for stage in self._make_stages()}
        seconds = {}
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name] = time.perf_counter() - start
        return seconds

    def read_last_input(self, image: int) -> Floats:
        return self._input.read_image(self._stream, image)

    def read_last_outputs(self, image: int) -> list[Floats]:
        return [output.read_image(self._stream, image) for output in self._outputs]

    def _stage_frames(self, frames: Sequence[Frame], letterboxes: Sequence[Letterbox], thresholds: Thresholds) -> None:
        shape = (max(len(frames), self._network.min_batch), *letterboxes[0].canvas)
        if (shape, thresholds) != self._bound_settings:
            with self._stream.device.lock:
                self._bound_settings, self._is_warm = None, False
                self._graphs.clear()
                self._input, self._outputs = self._execution.bind_shape(shape)
                if type(self._nms_stage) is not (stage_type := get_stage_type(self._network, thresholds)):
                    self._nms_stage = stage_type(self._stream, self._network.output_spec)
                self._nms_stage.bind_outputs(self._outputs, thresholds)
                self._bound_settings = shape, thresholds
        self._upload = self._staging.pack_frames(frames, letterboxes, shape[0])
        if self._staging.allocation_count != self._allocation_count:  # a graph that copies freed memory can crash
            self._graphs.clear()
            self._allocation_count = self._staging.allocation_count

    def _make_stages(self) -> dict[str, StreamOperation]:
        batch, _, height, width = self._input.shape
        tensor = self._input
        letterbox = launches.make_letterbox_launch(
            self._upload[0], batch, (height, width), PAD_VALUE, tensor.address, tensor.dtype
        )
        stages: dict[str, StreamOperation] = {
            "upload": partial(self._stream.copy_memory, *self._upload),
            "letterbox": partial(self._stream.launch_kernel, letterbox),
            "network": self._execution.enqueue_inference,
            "NMS": self._nms_stage.enqueue_nms,
            "download": self._nms_stage.enqueue_download,
        }
        return {name: operation for name, operation in stages.items() if name != "NMS" or self._nms_stage.has_kernels}

    def _run_stages(self, *names: str) -> None:
        key = self._upload[2], names
        if key in self._graphs:
            with self._stream.device.lock:  # before torch 2.7, a replay fails while another thread captures
                self._graphs[key]()
        else:
            steps = [enqueue_steps for name, enqueue_steps in self._make_stages().items() if name in names]

            def enqueue_steps() -> None:
                for step in steps:
                    step()

            with self._stream.device.lock:
                graph = self._capture_graph(enqueue_steps) if self._is_warm and self._is_capturable else None
                (graph or enqueue_steps)()
            if graph:
                self._graphs[key] = graph
        self._stream.synchronize_stream()
        self._is_warm = True

    def _capture_graph(self, operation: StreamOperation) -> StreamOperation | None:
        try:
            graph = self._execution.capture_graph(operation)
        except CudaError as error:
            _log.warning("Running without a CUDA graph, which is slower: %s", error)
            graph = None
        self._is_capturable = graph is not None
        return graph
