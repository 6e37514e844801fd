"""Running a large image in overlapping tiles of the model's size, and once as a whole."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from exporter.core.boxes import Image, Size
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds, truncate_detections
from exporter.errors import InputError
from exporter.runtime.interfaces import CoreAllocation, Pipeline, StageSeconds
from exporter.runtime.tile_merging import Region, merge_tiles
from exporter.system.threads import map_with_prefetch

DEFAULT_OVERLAP = 0.1
MAX_DET = 10_000
"""The default limit for a tiled image. Each tile keeps the model's own."""
_MAX_OVERLAP = 0.75


class TiledPipeline:
    """Tiles are views of the image, and only a few batches of them are converted at a time."""

    def __init__(self, pipeline: Pipeline, overlap: float, model: object) -> None:
        if not pipeline.output_spec.has_boxes:
            raise InputError(f"{model} is a classifier, which cannot be run in tiles")
        if not 0 <= overlap <= _MAX_OVERLAP:
            raise InputError(f"tile_overlap must be from 0 to {_MAX_OVERLAP}, got {overlap}")
        self._pipeline, self._overlap = pipeline, overlap
        self.description, self.names, self.num_classes = pipeline.description, pipeline.names, pipeline.num_classes
        self.size, self.batch, self.nms = pipeline.size, pipeline.batch, pipeline.nms
        self.task, self.output_spec = pipeline.task, pipeline.output_spec

    def check_thresholds(self, thresholds: Thresholds) -> None:
        self._pipeline.check_thresholds(self._limit_count(thresholds))

    def get_worker_count(self, cores: CoreAllocation) -> int:
        """One image at a time bounds the memory. Its tiles take every core."""
        return 1

    def import_gpu_frame(self, array: Any) -> NoReturn:
        raise InputError("a frame on the GPU cannot be run in tiles. Copy it to a NumPy array")

    def detect_frames(
        self, frames: Sequence[Image], thresholds: Thresholds, cores: CoreAllocation
    ) -> tuple[list[Detections], StageSeconds]:
        seconds, results = {"tiles": 0.0, "merge": 0.0}, []
        for image in frames:
            start, regions = (
                time.perf_counter(),
                list_regions((image.shape[0], image.shape[1]), self.size, self._overlap),
            )
            parts = list(self._detect_regions(image, regions, self._limit_count(thresholds), cores.core_count))
            merge_start = time.perf_counter()
            results.append(truncate_detections(merge_tiles(parts, regions, thresholds.agnostic_nms), thresholds))
            seconds["tiles"] += merge_start - start
            seconds["merge"] += time.perf_counter() - merge_start
        return results, seconds

    def time_stages(self, frames: Sequence[Image], thresholds: Thresholds, cores: CoreAllocation) -> StageSeconds:
        return self.detect_frames(frames, thresholds, cores)[1]

    def _limit_count(self, thresholds: Thresholds) -> Thresholds:
        return replace(
            thresholds, max_det=min(thresholds.max_det, (self.nms or self.output_spec.default_thresholds).max_det)
        )

    def _detect_regions(
        self, image: Image, regions: Sequence[Region], thresholds: Thresholds, core_count: int
    ) -> Iterator[Detections]:
        tiles = [image[top:bottom, left:right] for left, top, right, bottom in regions]
        batches = [tiles[start : start + self.batch] for start in range(0, len(tiles), self.batch)]
        cores = (
            CoreAllocation.allocate_for_throughput(core_count) if len(batches) > 1 else CoreAllocation(core_count, 1)
        )
        for detections, _ in map_with_prefetch(
            lambda batch: self._pipeline.detect_frames(batch, thresholds, cores),
            batches,
            self._pipeline.get_worker_count(cores),
        ):
            yield from detections


def list_regions(size: Size, tile_size: Size, overlap: float) -> list[Region]:
    """Return the whole image, then the fewest evenly spaced tiles that cover it, unless it fits into one."""
    spans = []
    for length, tile_length in zip(size, tile_size, strict=True):
        excess = max(0, length - tile_length)
        step_count = math.ceil(excess / (tile_length * (1 - overlap)))
        starts = (round(index * excess / max(1, step_count)) for index in range(step_count + 1))
        spans.append([(start, min(start + tile_length, length)) for start in starts])
    tiles = [(left, top, right, bottom) for (top, bottom), (left, right) in itertools.product(*spans)]
    return list(dict.fromkeys([(0, 0, size[1], size[0]), *tiles]))
