"""Letterbox and NMS on the CPU, around a backend that returns decoded rows."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from exporter.core.boxes import Image
from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox
from exporter.core.nms import Thresholds
from exporter.core.registry import TASKS
from exporter.errors import InputError
from exporter.runtime.interfaces import Backend, CoreAllocation, StageSeconds
from exporter.runtime.postprocessing import Postprocessor


class HostPipeline:
    def __init__(self, model: Path, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self.description, self.names, self.num_classes = backend.description, backend.names, backend.num_classes
        self.size, self.batch, self.nms = backend.size, backend.batch, backend.nms
        self.task, self.output_spec = backend.task, backend.output_spec
        self._task = TASKS[backend.task]
        self._postprocess = Postprocessor(self.task, self.output_spec, model, self.description)

    def check_thresholds(self, thresholds: Thresholds) -> None:
        self._task.check_thresholds(thresholds, self._model)

    def get_worker_count(self, cores: CoreAllocation) -> int:
        return cores.stream_count

    def import_gpu_frame(self, array: Any) -> NoReturn:
        raise InputError(f"a frame on the GPU needs an engine or a checkpoint on that GPU, not {self.description}")

    def detect_frames(
        self, frames: Sequence[Image], thresholds: Thresholds, cores: CoreAllocation
    ) -> tuple[list[Detections], StageSeconds]:
        timestamps = [time.perf_counter()]
        feeds = self._backend.prepare_feeds(frames, thresholds.conf_thres)
        timestamps.append(time.perf_counter())
        outputs = self._backend.run_inference(feeds, thresholds.conf_thres, len(frames), cores)
        timestamps.append(time.perf_counter())
        detections = [
            self._postprocess(output, Letterbox.from_sizes((image.shape[0], image.shape[1]), self.size), thresholds)
            for output, image in zip(outputs, frames, strict=True)
        ]
        timestamps.append(time.perf_counter())
        return detections, dict(zip(self._task.stage_names, np.diff(timestamps).tolist(), strict=True))

    def time_stages(self, frames: Sequence[Image], thresholds: Thresholds, cores: CoreAllocation) -> StageSeconds:
        return self.detect_frames(frames, thresholds, cores)[1]
