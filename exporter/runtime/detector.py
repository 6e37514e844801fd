"""`Detector`: run a model on images and return their detections."""

import copy
import difflib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from exporter.core.boxes import Image, Size
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds
from exporter.core.shape_limits import check_input_shape
from exporter.data.frames import Frame
from exporter.data.image_conversion import convert_image
from exporter.data.images import PathLike, find_images
from exporter.data.urls import is_live
from exporter.errors import ImageRejectedError, InputError
from exporter.runtime.backend_selection import get_image_reader, open_pipeline
from exporter.runtime.inputs import GpuArray, ImageInput, expand_videos
from exporter.runtime.interfaces import CoreAllocation, Pipeline, StageSeconds
from exporter.runtime.tiling import DEFAULT_OVERLAP, MAX_DET, TiledPipeline
from exporter.runtime.triton.address import redact_url
from exporter.system.threads import count_available_cores, map_on_demand, map_with_prefetch

_CUDA_DEVICE_TYPES = (2, 13)
"""DLPack's kDLCUDA and kDLCUDAManaged."""


@dataclass(frozen=True)
class _PendingInput:
    index: int
    item: Any
    frame: Any
    """`item` itself. For a GPU array, the pipeline's copy, or the `InputError` that importing it raised."""


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    index: int
    """The image's index in the input."""
    source: Path | None
    """None for an array or a live source."""
    image: Image
    """For a frame on the GPU, the input array."""
    detections: Detections
    seconds: dict[str, float] = field(default_factory=dict)
    """Time spent on this image, by stage."""
    frame: Frame | None = None
    """Set for a video or a stream."""

    def __repr__(self) -> str:
        source = repr(str(self.source)) if self.source else f"input {self.index}"
        if self.frame:
            source = f"{self.frame.footage.name!r} frame {self.frame.number}"
        return "Result({}, {}x{}, {!r})".format(source, *self.image.shape[:2], self.detections)


class Detector:
    """A loaded model. It is thread-safe, and no call modifies an earlier result."""

    def __init__(
        self,
        model: PathLike,
        *,
        backend: str = "auto",
        device: str | None = None,
        imgsz: int | Size | None = None,
        batch_size: int | None = None,
        conf_thres: float | None = None,
        iou_thres: float | None = None,
        max_det: int | None = None,
        classes: Iterable[int | str] | None = None,
        agnostic_nms: bool | None = None,
        threads: int | None = None,
        tile: bool = False,
        tile_overlap: float = DEFAULT_OVERLAP,
    ) -> None:
        """Load `model`. A threshold that is None defaults to the exported value, or else to the model family's.

        `classes` are ids or names. With `tile`, a large image is also run in tiles of the model's size, which share at
        least the fraction `tile_overlap` of a side.
        """
        overrides = {"conf_thres": conf_thres, "iou_thres": iou_thres, "max_det": max_det, "agnostic_nms": agnostic_nms}
        Thresholds.from_defaults(None, **overrides)  # validate before loading the model
        if threads is not None and threads < 1:
            raise InputError(f"threads must be >= 1, got {threads}")
        check_input_shape(imgsz, batch_size)
        self.model, self._read_image = redact_url(model), get_image_reader(model)
        self._core_count = threads or count_available_cores()
        pipeline = open_pipeline(model, backend, device, imgsz, batch_size)
        self._pipeline: Pipeline = pipeline
        model = self.model
        self.backend, self.imgsz, self.batch_size = pipeline.description, pipeline.size, pipeline.batch
        self.task, self.output_spec = pipeline.task, pipeline.output_spec
        if batch_size not in (None, self.batch_size):
            raise InputError(
                f"{self.backend} runs {model} in batches of {self.batch_size}, got batch_size={batch_size}. "
                "Only a dynamic engine, or a checkpoint on a GPU, takes a batch size"
            )
        self.names = pipeline.names or tuple(map(str, range(pipeline.num_classes or 0)))
        self.thresholds = Thresholds.from_defaults(
            pipeline.nms or pipeline.output_spec.default_thresholds,
            classes=None if classes is None else _resolve_classes(classes, self.names, model),
            **overrides,
        )
        if tile:
            self._pipeline = TiledPipeline(pipeline, tile_overlap, model)
            self.thresholds = replace(self.thresholds, max_det=max_det or MAX_DET)
        self._pipeline.check_thresholds(self.thresholds)

    def __repr__(self) -> str:
        size = "{}x{}".format(*self.imgsz)
        return f"Detector({str(self.model)!r}: {self.task}, {len(self.names)} classes, {size}, {self.backend})"

    def name(self, class_id: int) -> str:
        return self.names[class_id] if self.names else str(class_id)

    def copy_with_thresholds(self, thresholds: Thresholds) -> "Detector":
        """Return a detector that shares the loaded model and uses `thresholds`."""
        self._pipeline.check_thresholds(thresholds)
        detector = copy.copy(self)
        detector.thresholds = thresholds
        return detector

    def __call__(self, image: ImageInput) -> Detections:
        """Return the detections of `image` in source pixels, using all cores."""
        (detections,) = self.detect_batch([image])
        return detections

    def get_worker_count(self) -> int:
        """Return the number of threads that should call `detect_batch` with `concurrent`."""
        return self._pipeline.get_worker_count(CoreAllocation.allocate_for_throughput(self._core_count))

    def detect_batch(self, images: Sequence[ImageInput], *, concurrent: bool = False) -> list[Detections]:
        """Return the detections of each image. This runs on the calling thread, without prefetching.

        With `concurrent`, the call takes only its share of the cores, and other threads are expected to use the rest.
        """
        cores = (
            CoreAllocation.allocate_for_throughput(self._core_count)
            if concurrent
            else CoreAllocation(self._core_count, 1)
        )
        detections = []
        for start in range(0, len(images), self.batch_size):
            batch = [self._acquire_input(0, item, copy=False) for item in images[start : start + self.batch_size]]
            for outcome in self._detect_inputs(batch, cores):
                if isinstance(outcome, InputError):
                    raise outcome
                detections.append(outcome.detections)
        return detections

    def stream(
        self,
        images: PathLike | Iterable[ImageInput],
        *,
        on_error: Callable[[InputError], None] | None = None,
        in_worker: Callable[[Result], None] | None = None,
        live: bool = False,
    ) -> Iterator[Result]:
        """Yield a result for each image in input order, processing several images in parallel.

        `images` may also be one file, directory or pattern. A video gives a result for each frame.
        An unreadable image raises `InputError`, or goes to `on_error` and is skipped. So does an incomplete video,
        after its frames. `in_worker` is called with each result on the thread that made it, in no particular order.
        Use it for slow work such as saving images.
        With `live`, there is no prefetching and no waiting to fill a batch.
        """
        if isinstance(images, str | os.PathLike):
            if is_live(images):
                raise InputError(f"{redact_url(images)} is a live source. Give a LiveSource for it, with live=True")
            images = find_images(images, videos=True).images
        errors: list[InputError] = []
        images = expand_videos(images, 1, on_error or errors.append)
        pending_inputs = (self._acquire_input(index, item, copy=True) for index, item in enumerate(images))
        batches = iter(lambda: list(islice(pending_inputs, 1 if live else self.batch_size)), [])
        cores = CoreAllocation.allocate_for_throughput(self._core_count)
        first_batches = [] if live else list(islice(batches, max(2, cores.stream_count)))
        if not live and len(first_batches) < max(2, cores.stream_count):
            cores = CoreAllocation(self._core_count, 1)

        def process_batch(batch: list[_PendingInput]) -> list[Result | InputError]:
            outcomes = self._detect_inputs(batch, cores)
            for outcome in outcomes:
                if in_worker and isinstance(outcome, Result):
                    in_worker(outcome)
            return outcomes

        worker_count = self._pipeline.get_worker_count(cores)
        if live:
            batch_outcomes = map_on_demand(process_batch, batches, worker_count)
        else:
            batch_outcomes = (
                map(process_batch, first_batches)
                if len(first_batches) < 2
                else map_with_prefetch(process_batch, chain(_drain_batches(first_batches), batches), worker_count)
            )
        for outcome in chain.from_iterable(batch_outcomes):
            if isinstance(outcome, Result):
                yield outcome
            elif on_error:
                on_error(outcome)
            else:
                raise outcome
        if errors:
            raise errors[0]

    def time_stages(self, images: Sequence[Image]) -> StageSeconds:
        """Run one batch and return the duration of each stage."""
        return self._pipeline.time_stages(images, self.thresholds, CoreAllocation(self._core_count, 1))

    def _acquire_input(self, index: int, item: ImageInput, *, copy: bool) -> _PendingInput:
        """Wrap `item`. Prefetching needs `copy`, because the caller may reuse an array for its next frame."""
        if isinstance(item, np.ndarray):
            image = item.copy() if copy else item
            return _PendingInput(index, image, image)
        if copy and isinstance(item, bytearray | memoryview):
            return self._acquire_input(index, bytes(item), copy=False)
        if isinstance(item, GpuArray) and item.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES:
            try:
                return _PendingInput(index, item, self._pipeline.import_gpu_frame(item))
            except InputError as error:
                return _PendingInput(index, item, error)
        return _PendingInput(index, item, item)

    def _detect_inputs(self, batch: Sequence[_PendingInput], cores: CoreAllocation) -> list[Result | InputError]:
        start = time.perf_counter()
        frames_or_errors = [
            _load_image(pending.frame, self._read_image) if pending.frame is pending.item else pending.frame
            for pending in batch
        ]
        frames = [frame for frame in frames_or_errors if not isinstance(frame, InputError)]
        if not frames:
            return [error for error in frames_or_errors if isinstance(error, InputError)]
        read_seconds = time.perf_counter() - start
        try:
            detections, stages = self._pipeline.detect_frames(frames, self.thresholds, cores)
        except ImageRejectedError as error:  # a server is sent one image at a time
            return [error]
        detections_iterator = (replace(result, names=self.names, task=self.task) for result in detections)
        seconds = {stage: duration / len(frames) for stage, duration in ({"read": read_seconds} | stages).items()}

        def make_result(pending: _PendingInput, frame: Any) -> Result:
            if isinstance(pending.item, Frame):
                return Result(
                    pending.index,
                    pending.item.footage.path,
                    frame,
                    next(detections_iterator),
                    {**seconds},
                    pending.item,
                )
            if isinstance(pending.item, str | os.PathLike):
                return Result(pending.index, Path(pending.item), frame, next(detections_iterator), {**seconds})
            return Result(
                pending.index,
                None,
                frame if pending.frame is pending.item else pending.item,
                next(detections_iterator),
                {**seconds},
            )

        return [
            frame if isinstance(frame, InputError) else make_result(pending, frame)
            for pending, frame in zip(batch, frames_or_errors, strict=True)
        ]


def _drain_batches(batches: list[list[_PendingInput]]) -> Iterator[list[_PendingInput]]:
    while batches:
        yield batches.pop(0)


def _load_image(item: ImageInput, read_image: Callable[[PathLike], Image]) -> Image | InputError:
    if isinstance(item, Frame):
        return item.to_image()
    try:
        return read_image(item) if isinstance(item, str | os.PathLike) else convert_image(item)
    except InputError as error:
        return error


def _resolve_classes(
    classes: Iterable[int | str] | int | str, names: tuple[str, ...], model: object
) -> tuple[int, ...]:
    """Return the ids of `classes`. A name stands for every class that has it."""
    class_ids = []
    for value in [classes] if isinstance(classes, int | str) else classes:
        if not isinstance(value, str):
            if names and not 0 <= value < len(names):
                raise InputError(f"classes: {model} has no class {value}, expected ids from 0 to {len(names) - 1}")
            class_ids.append(value)
        elif value in names:
            class_ids += [class_id for class_id, name in enumerate(names) if name == value]
        else:
            examples = difflib.get_close_matches(value, names) or names[:10]
            raise InputError(f"classes: {model} has no class {value!r}. Its names include {list(examples)}")
    return tuple(class_ids)
