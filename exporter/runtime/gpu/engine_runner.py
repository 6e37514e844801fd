"""An engine with host input and outputs: for checks, and for classifiers."""

from collections.abc import Sequence

import numpy as np

from exporter.core.boxes import Floats, Image
from exporter.core.output_spec import ImageOutput
from exporter.errors import CheckError
from exporter.evaluation.known_answer import make_probe_input
from exporter.evaluation.sanity_checks import find_output_mismatch
from exporter.runtime.gpu.cuda import Device, Memory, Stream
from exporter.runtime.gpu.engine_network import EngineNetwork
from exporter.runtime.gpu.network import Tensor
from exporter.runtime.interfaces import CoreAllocation, Feeds


class EngineRunner:
    """Thread-safe: calls are serialized by the device's lock."""

    def __init__(self, network: EngineNetwork, device: Device) -> None:
        self._device = device
        with device.activate_context(), device.lock:
            self._stream, self._pinned = Stream(device), Memory(device, pinned=True)
            self._execution = network.create_execution(self._stream)
        self._tensors: tuple[Tensor, list[Tensor]] = Tensor(0, (), ""), []

    def __call__(self, tensor: Floats) -> list[Floats]:
        with self._device.activate_context(), self._device.lock:
            if self._tensors[0].shape != tensor.shape:
                self._tensors = self._execution.bind_shape((len(tensor), tensor.shape[2], tensor.shape[3]))
            images, outputs = self._tensors
            self._pinned.reserve_bytes(images.nbytes)
            self._pinned.to_array()[: images.nbytes].view(images.dtype)[:] = tensor.ravel()
            self._stream.copy_memory(images.address, self._pinned.address, images.nbytes)
            self._execution.enqueue_inference()
            arrays = (self._stream.read_array(output.address, output.shape, output.dtype) for output in outputs)
            return [output.astype(np.float32, copy=False) for output in arrays]


class EngineBackend:
    """Checks the known answer, if there is a manifest, when it is created."""

    nms = None

    def __init__(self, network: EngineNetwork, device: Device) -> None:
        self.description = f"{network.description} on {device.gpu.name}"
        self.names, self.num_classes, self.task = network.names, network.num_classes, network.task
        self.output_spec = network.output_spec
        self.size, self.batch = network.size, network.batch
        self.run, self._input_spec, self._min_batch = (
            EngineRunner(network, device),
            network.input_spec,
            network.min_batch,
        )
        if (manifest := network.file.manifest) is None:
            return
        for slot, rows in enumerate(self.run(make_probe_input(manifest.imgsz).repeat(self.batch, axis=0))[0]):
            if problem := find_output_mismatch(rows, manifest):
                raise CheckError(
                    f"{network.file.path} does not give the answer in its manifest with {self.description}, in batch "
                    f"slot {slot}: {problem}. Build it again on this machine"
                )

    def prepare_feeds(self, images: Sequence[Image], conf_thres: float) -> Feeds:
        return {"images": self._input_spec.make_tensor(images, self.size, max(len(images), self._min_batch))}

    def run_inference(
        self, feeds: Feeds, conf_thres: float, images: int, cores: CoreAllocation
    ) -> Sequence[ImageOutput]:
        return self.output_spec.read_batch_outputs(
            [list(output[:images]) for output in self.run(feeds["images"])], self.size
        )
