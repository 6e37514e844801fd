"""A model on a Triton server as a Detector's pipeline. Letterbox, network and NMS all run there."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import cv2
import msgspec
import numpy as np

from exporter.core import built_in_nms
from exporter.core.boxes import Image, Size
from exporter.core.detections import Detections
from exporter.core.letterbox import round_size
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds
from exporter.core.output_spec import Nms
from exporter.core.registry import TASKS
from exporter.data.image_decoding import decode_image
from exporter.data.images import PathLike, read_file
from exporter.errors import CheckError, ExporterError, ImageRejectedError, InputError
from exporter.runtime.interfaces import CoreAllocation, StageSeconds
from exporter.runtime.triton import contract
from exporter.runtime.triton.address import Address
from exporter.runtime.triton.connection import Connection, ServerUnavailableError
from exporter.runtime.triton.transports import RequestError

_HTTP_PAYLOAD_TOO_LARGE = "413"


class _FileBackedImage(np.ndarray[Any, np.dtype[np.uint8]]):
    """A decoded image with its file's path and bytes. A copy or a view has neither."""

    file: tuple[PathLike, bytes] | None = None
    was_sent = False


def read_file_backed_image(path: PathLike) -> Image:
    """Read an image and keep its encoded bytes, which are smaller to send and need no re-encoding."""
    data = read_file(path)
    image = decode_image(data, path).view(_FileBackedImage)
    image.file = path, data
    return image


def _encode_image(image: Image) -> tuple[PathLike, bytes]:
    """Return a name for messages and the bytes to send. The caller may have modified an image that was sent before."""
    if isinstance(image, _FileBackedImage) and image.file:
        name, data = image.file
        if not image.was_sent or np.array_equal(image, decode_image(data, name)):
            image.was_sent = True
            return name, data
    return "a frame", cv2.imencode(".bmp", image)[1].tobytes()


class TritonPipeline:
    batch = 1

    def __init__(self, address: Address, imgsz: int | Size | None) -> None:
        self._address, self._connection = address, Connection(address)
        self._version = str(address.options.version or "")
        parameters = self._fetch_parameters()
        self._limits = contract.from_parameters(parameters, contract.Limits)
        self.nms: Nms | None = contract.from_parameters(parameters, Nms)
        exported_manifest = Manifest.from_json(parameters[contract.MANIFEST], address.redacted_url)
        self.manifest = replace(exported_manifest, nms=self.nms)
        self.built_in_nms = exported_manifest.nms if exported_manifest.engine else None
        self.description = f"Triton over {'gRPC' if address.grpc else 'HTTP'}"
        self.names, self.size = self.manifest.names, self.manifest.imgsz
        self.task, self.output_spec = exported_manifest.task, exported_manifest.outputs
        self._task = TASKS[self.task]
        self.num_classes: int | None = len(self.names)
        if imgsz is not None and round_size(imgsz, self.manifest.head.max_stride) != self.size:
            raise InputError(
                f"{address.redacted_url} is served at {self.size[0]}x{self.size[1]}, got imgsz={imgsz}. Omit --imgsz"
            )

    def check_thresholds(self, thresholds: Thresholds) -> None:
        self._task.check_thresholds(thresholds, self._address.redacted_url)

    def get_worker_count(self, cores: CoreAllocation) -> int:
        return self._address.options.requests

    def import_gpu_frame(self, array: Any) -> NoReturn:
        raise InputError("a frame on the GPU cannot be sent to a server. Copy it to a NumPy array")

    def detect_frames(
        self, frames: Sequence[Image], thresholds: Thresholds, cores: CoreAllocation
    ) -> tuple[list[Detections], StageSeconds]:
        start = time.perf_counter()
        return [self._detect_image(frame, thresholds) for frame in frames], {"request": time.perf_counter() - start}

    def time_stages(self, frames: Sequence[Image], thresholds: Thresholds, cores: CoreAllocation) -> StageSeconds:
        return self.detect_frames(frames, thresholds, cores)[1]

    def _fetch_parameters(self) -> dict[str, str]:
        """Fetch the model's parameters. An ensemble's parameters are in the configs of its steps."""
        try:
            config = self._connection.get_model_config(self._address.model, self._version)
            steps = config.get("ensemble_scheduling", {}).get("step", [])
            configs = [config, *(self._connection.get_model_config(step["model_name"], "") for step in steps)]
        except ServerUnavailableError as error:
            raise InputError(f"{self._address.redacted_url}: {error}") from None
        except RequestError as error:
            raise InputError(f"{self._address.redacted_url} returned: {error}") from None
        parameters = {
            name: value for model_config in configs for name, value in contract.get_parameters(model_config).items()
        }
        takes_images = any(tensor["name"] == contract.IMAGE for tensor in config.get("input", []))
        if not takes_images or contract.MANIFEST not in parameters:
            raise InputError(f"{self._address.redacted_url} is not a detector written by yolo-export --include triton")
        return parameters

    def _detect_image(self, image: Image, thresholds: Thresholds) -> Detections:
        url = self._address.redacted_url
        name, data = _encode_image(image)
        if violation := self._limits.find_size_violation(len(data)):
            raise ImageRejectedError(f"{name}: too large for {url}: {violation}")
        inputs = {contract.IMAGE: data, contract.THRESHOLDS: msgspec.json.encode(thresholds, enc_hook=np.generic.item)}
        output_names = (
            contract.IMAGE_SIZE,
            *built_in_nms.OUTPUTS,
            *self._task.describe_served_tensors(self.output_spec),
        )
        try:
            size, *outputs = self._connection.run_inference(self._address.model, self._version, inputs, output_names)
        except ServerUnavailableError as error:
            raise ServerUnavailableError(f"{url} stopped at {name}: {error}. The results before it are kept") from None
        except RequestError as error:
            error_type = (
                ImageRejectedError
                if contract.IMAGE_REJECTED_PREFIX in str(error) or error.status == _HTTP_PAYLOAD_TOO_LARGE
                else ExporterError
            )
            raise error_type(f"{name}: {url} returned: {error}") from None
        (detections,) = built_in_nms.unpack_nms_outputs(*outputs[: len(built_in_nms.OUTPUTS)])
        if tuple(size[0]) != image.shape[:2]:
            raise CheckError(
                f"{name} is {image.shape[0]}x{image.shape[1]}, but {url} decoded {size[0, 0]}x{size[0, 1]}"
            )
        if not isinstance(detections, Detections) or detections.class_id.max(initial=0) >= len(self.names):
            raise CheckError(f"{url} no longer serves the model that it did when the run began")
        task_tensors = [output[0, : len(detections)].copy() for output in outputs[len(built_in_nms.OUTPUTS) :]]
        return self._task.decode_served_tensors(detections, task_tensors, (image.shape[0], image.shape[1]))
