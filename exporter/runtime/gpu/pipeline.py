"""The backend that does all of a batch's work on the GPU."""

import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from exporter.core.boxes import Size
from exporter.core.built_in_nms import OVERFLOW, check_built_in_thresholds
from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox
from exporter.core.nms import Thresholds, select_detections, truncate_detections
from exporter.core.output_spec import ImageOutput
from exporter.errors import CheckError
from exporter.runtime.gpu.cuda import Device, Stream
from exporter.runtime.gpu.frames import FrameImporter, GpuFrame
from exporter.runtime.gpu.network import Network
from exporter.runtime.gpu.nms_stage import StageResult
from exporter.runtime.gpu.staging import Frame
from exporter.runtime.gpu.stream_context import StreamContext
from exporter.runtime.interfaces import CoreAllocation, StageSeconds
from exporter.runtime.postprocessing import Postprocessor

_STREAM_CONTEXT_COUNT = 2
"""While one batch is in the network, the next is packed and uploaded."""
_MAX_FRAMES_IN_FLIGHT = 256


class GpuPipeline:
    """Threads may share one. `model` names it in errors."""

    def __init__(self, model: object, device: Device, network: Network) -> None:
        self.model, self.network, self._device = model, network, device
        self.description = f"{network.description} on {device.gpu.name}"
        self.names, self.num_classes, self.nms = network.names, network.num_classes, network.nms
        self.size, self.batch = network.size, network.batch
        self.task, self.output_spec = network.task, network.output_spec
        self._postprocess = Postprocessor(self.task, self.output_spec, model, self.description)
        with device.activate_context():
            self._frame_importer = FrameImporter(Stream(device))
        # A stream context is created on demand, and the most recently used is taken first.
        self._idle_contexts: queue.LifoQueue[StreamContext | None] = queue.LifoQueue()
        for _ in range(_STREAM_CONTEXT_COUNT):
            self._idle_contexts.put(None)

    def get_worker_count(self, cores: CoreAllocation) -> int:
        """Return more workers than there are stream contexts, since they mostly decode images."""
        return min(
            CoreAllocation.allocate_for_throughput(cores.core_count).stream_count,
            max(_STREAM_CONTEXT_COUNT, _MAX_FRAMES_IN_FLIGHT // self.batch),
        )

    def import_gpu_frame(self, array: Any) -> GpuFrame:
        with self._device.activate_context():
            return self._frame_importer.import_frame(array)

    def detect_frames(
        self, frames: Sequence[Frame], thresholds: Thresholds, cores: CoreAllocation
    ) -> tuple[list[Detections], StageSeconds]:
        letterboxes = fit_letterboxes(frames, self.size)
        with self.acquire_stream_context() as context:
            start = time.perf_counter()
            results = context.detect_frames(frames, letterboxes, thresholds)
            seconds = {"GPU": time.perf_counter() - start}
        pairs = zip(results, letterboxes, strict=True)
        return [self._restore_result(result, letterbox, thresholds) for result, letterbox in pairs], seconds

    def time_stages(self, frames: Sequence[Frame], thresholds: Thresholds, cores: CoreAllocation) -> StageSeconds:
        with self.acquire_stream_context() as context:
            return context.time_stages(frames, fit_letterboxes(frames, self.size), thresholds)

    def check_thresholds(self, thresholds: Thresholds) -> None:
        if self.nms:
            check_built_in_thresholds(self.nms, thresholds, self.model)

    def get_boxes(self, result: StageResult, thresholds: Thresholds) -> Detections:
        """Return the boxes of `result` on the canvas. Raise `CheckError` if it is invalid."""
        if isinstance(result, Detections):
            return result
        if isinstance(result, ImageOutput) and np.isfinite(result.rows).all():
            return select_detections(result.rows, self.output_spec, thresholds)
        if result == OVERFLOW:
            raise CheckError(
                f"{self.model}: an image has more candidates than the 5,000 that TensorRT's NMS layer takes, so "
                "detections would be missing. Export with a higher --conf-thres, with --nms-plugin, or without --nms"
            )
        raise CheckError(
            f"{self.model} returned NaN, infinity or scores outside 0 to 1 on {self.description}, "
            "so its results cannot be used"
        )

    @contextmanager
    def acquire_stream_context(self) -> Iterator[StreamContext]:
        context = self._idle_contexts.get()
        try:
            with self._device.activate_context():
                context = context or StreamContext(self._device, self.network)
                yield context
        finally:
            self._idle_contexts.put(context)

    def _restore_result(self, result: StageResult, letterbox: Letterbox, thresholds: Thresholds) -> Detections:
        if isinstance(result, ImageOutput):
            return self._postprocess(result, letterbox, thresholds)
        detections = self.get_boxes(result, thresholds)
        if self.nms:  # suppression goes by falling confidence, so stricter limits only cut its result short
            detections = truncate_detections(detections, thresholds)
        return replace(detections, xyxy=letterbox.to_source(detections.xyxy))


def fit_letterboxes(frames: Sequence[Frame], size: Size) -> list[Letterbox]:
    return [Letterbox.from_sizes((frame.shape[0], frame.shape[1]), size) for frame in frames]
