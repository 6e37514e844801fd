"""The models that run in Triton's Python backend: a Detector, and the ensemble's letterbox and NMS steps.

Each takes a batch of requests, and returns outputs or an error for each. A request may hold several images.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from exporter.core.boxes import Image, Size
from exporter.core.detections import Detections
from exporter.core.input_spec import InputSpec
from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds
from exporter.core.output_spec import Nms
from exporter.core.registry import TASKS
from exporter.data.image_decoding import decode_image
from exporter.errors import ExporterError, InputError, PixelLimitError
from exporter.graph.core import Array
from exporter.graph.outputs import INPUT
from exporter.runtime.detector import Detector
from exporter.runtime.postprocessing import Postprocessor
from exporter.runtime.triton import contract
from exporter.system.threads import count_available_cores

Tensors = dict[str, Array]
Step = Callable[[Sequence[Tensors]], list[Tensors | ExporterError]]
InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

STEP, DETECT, LETTERBOX, NMS = "step", "detect", "letterbox", "nms"
"""The name and the values of the parameter that selects a model's step."""
INPUT_SPEC = "input_spec"
"""The `LETTERBOX` step's parameter for any other preprocessing than a letterbox, as JSON."""


@dataclass(frozen=True)
class DetectorParameters:
    """The parameters of the `DETECT` step."""

    model_file: str
    threads: int = 0
    """Per instance. 0 divides the cores among the instances on a device."""


def open_step(config: Mapping[str, Any], version_directory: Path, device: str) -> Step:
    parameters = contract.get_parameters(config)
    limits = contract.from_parameters(parameters, contract.Limits)
    if parameters[STEP] == LETTERBOX:
        _, height, width = next(tensor["dims"] for tensor in config["output"] if tensor["name"] == INPUT)
        input_spec = msgspec.json.decode(parameters.get(INPUT_SPEC, "{}"), type=InputSpec)
        return _make_per_request_step(partial(_preprocess_images, limits, input_spec, (height, width)))
    manifest = Manifest.from_json(parameters[contract.MANIFEST], "config.pbtxt")
    defaults = Thresholds.from_defaults(contract.from_parameters(parameters, Nms))
    codec = _DetectionCodec(manifest, defaults)
    if parameters[STEP] == NMS:
        return _make_per_request_step(partial(_postprocess_outputs, codec, manifest))
    detector_parameters = contract.from_parameters(parameters, DetectorParameters)
    threads = detector_parameters.threads or max(
        1, count_available_cores() // sum(group["count"] for group in config["instance_group"])
    )
    detector = Detector(
        version_directory / detector_parameters.model_file, device=device, imgsz=manifest.imgsz, threads=threads
    )
    if detector.names != manifest.names:
        raise InputError(
            f"{detector.model} has other class names than the manifest in config.pbtxt. Export the repository again"
        )
    return _DetectStep(detector.copy_with_thresholds(defaults), codec, limits, threads)


class _DetectionCodec:
    """Parses a request's thresholds and encodes its detections as output tensors."""

    def __init__(self, manifest: Manifest, defaults: Thresholds) -> None:
        self._labels, self._defaults = np.array([name.encode() for name in manifest.names], object), defaults
        self._task = TASKS[manifest.task]
        self._output_names = (*contract.OUTPUTS, *self._task.describe_served_tensors(manifest.outputs))

    def read_thresholds(self, request: Tensors, image_count: int) -> list[Thresholds]:
        texts = request.get(contract.THRESHOLDS)
        return (
            [self._defaults] * image_count
            if texts is None
            else [self._parse_thresholds(text) for text in texts.ravel()]
        )

    def encode_detections(self, detections: Sequence[Detections], sizes: Array) -> Tensors:
        """Return the output tensors, zero-padded to the largest detection count in the request."""
        counts = np.array([[len(image_detections)] for image_detections in detections], np.int32)
        boxes, scores, classes, labels, *task_tensors = map(
            _stack_padded, zip(*map(self._encode_image, detections), strict=True)
        )
        return dict(
            zip(self._output_names, (counts, boxes, scores, classes, labels, sizes, *task_tensors), strict=True)
        )

    def _encode_image(self, detections: Detections) -> list[Array]:
        return [
            detections.xyxy.astype(np.float32),
            detections.confidence.astype(np.float32),
            detections.class_id.astype(np.int32),
            self._labels[detections.class_id],
            *self._task.encode_served_tensors(detections),
        ]

    def _parse_thresholds(self, text: bytes) -> Thresholds:
        try:
            overrides = msgspec.json.decode(text, type=dict[str, Any])
            if unknown_keys := overrides.keys() - vars(self._defaults):
                raise InputError(
                    f"unknown threshold {min(unknown_keys)!r}, expected one of {', '.join(vars(self._defaults))}"
                )
            thresholds = msgspec.convert(vars(self._defaults) | overrides, Thresholds)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"the thresholds are not valid: {error}") from error
        if any(not 0 <= class_id < len(self._labels) for class_id in thresholds.classes or ()):
            raise InputError(f"classes={thresholds.classes} has an id outside 0 to {len(self._labels) - 1}")
        self._task.check_thresholds(thresholds, "the served model")
        return thresholds


def _stack_padded(arrays: Sequence[Array]) -> Array:
    """Stack `arrays`, padding their first axis with zeros or empty strings."""
    shape, dtype = (len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype
    stacked = np.full(shape, b"" if dtype.hasobject else 0, dtype)
    for padded, array in zip(stacked, arrays, strict=True):
        padded[: len(array)] = array
    return stacked


@dataclass(frozen=True)
class _DecodedRequest:
    images: list[Image]
    thresholds: list[Thresholds]


class _DetectStep:
    def __init__(self, detector: Detector, codec: _DetectionCodec, limits: contract.Limits, threads: int) -> None:
        self._detector, self._codec, self._limits = detector, codec, limits
        self._decode_pool = ThreadPoolExecutor(threads)

    def __call__(self, requests: Sequence[Tensors]) -> list[Tensors | ExporterError]:
        decoded_requests = list(self._decode_pool.map(partial(_catch_error, self._decode_request), requests))
        valid_requests = [decoded for decoded in decoded_requests if isinstance(decoded, _DecodedRequest)]
        try:
            responses = iter(list[Tensors | ExporterError](self._process_requests(valid_requests)))
        except ExporterError:  # retry each request alone, so that only the faulty one fails
            responses = (
                _catch_error(lambda decoded: self._process_requests([decoded])[0], decoded)
                for decoded in valid_requests
            )
        return [next(responses) if isinstance(decoded, _DecodedRequest) else decoded for decoded in decoded_requests]

    def _decode_request(self, request: Tensors) -> _DecodedRequest:
        thresholds = self._codec.read_thresholds(request, len(request[contract.IMAGE]))
        return _DecodedRequest(_decode_images(request, self._limits), thresholds)

    def _process_requests(self, decoded_requests: Sequence[_DecodedRequest]) -> list[Tensors]:
        image_settings = (
            pair for decoded in decoded_requests for pair in zip(decoded.thresholds, decoded.images, strict=True)
        )
        detections = (
            result.detections
            for thresholds, pairs in groupby(image_settings, key=lambda pair: pair[0])
            for result in self._detector.copy_with_thresholds(thresholds).stream([image for _, image in pairs])
        )
        return [
            self._codec.encode_detections([next(detections) for _ in decoded.images], _get_image_sizes(decoded.images))
            for decoded in decoded_requests
        ]


def _preprocess_images(limits: contract.Limits, spec: InputSpec, size: Size, request: Tensors) -> Tensors:
    images = _decode_images(request, limits)
    return {INPUT: spec.make_tensor(images, size, len(images)), contract.IMAGE_SIZE: _get_image_sizes(images)}


def _postprocess_outputs(codec: _DetectionCodec, manifest: Manifest, request: Tensors) -> Tensors:
    spec, size, sizes = manifest.outputs, manifest.imgsz, request[contract.IMAGE_SIZE].copy()
    postprocess = Postprocessor(manifest.task, spec, "the network", "Triton")
    outputs = spec.read_batch_outputs([request[name] for name in spec.names], size)
    letterboxes = [Letterbox.from_sizes(tuple(source_size), size) for source_size in sizes.tolist()]
    detections = map(postprocess, outputs, letterboxes, codec.read_thresholds(request, len(sizes)))
    return codec.encode_detections(list(detections), sizes)


def _decode_images(request: Tensors, limits: contract.Limits) -> list[Image]:
    if not request[contract.IMAGE].size:
        raise InputError("the request holds no image")
    images = []
    for data in request[contract.IMAGE].ravel():
        if violation := limits.find_size_violation(len(data)):
            raise InputError(f"{contract.IMAGE_REJECTED_PREFIX}: {violation}")
        try:
            images.append(decode_image(data, contract.IMAGE_REJECTED_PREFIX))
        except PixelLimitError as error:
            raise InputError(
                f"{contract.IMAGE_REJECTED_PREFIX}: it is larger than max_pixels, {limits.max_pixels:,}"
            ) from error
    return images


def _get_image_sizes(images: Sequence[Image]) -> Array:
    return np.array([image.shape[:2] for image in images], np.int32)


def _make_per_request_step(function: Callable[[Tensors], Tensors]) -> Step:
    return lambda requests: [_catch_error(function, request) for request in requests]


def _catch_error(function: Callable[[InputT], OutputT], argument: InputT) -> OutputT | ExporterError:
    """Return an `ExporterError` instead of raising it, which would fail Triton's whole batch."""
    try:
        return function(argument)
    except ExporterError as error:
        return error
