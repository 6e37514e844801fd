"""A checkpoint in PyTorch, with preprocessing and the decode on the CPU."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch

from exporter.core.boxes import Image, Size
from exporter.core.output_spec import ImageOutput
from exporter.core.shape_limits import check_host_memory
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.model.device import disable_tf32
from exporter.runtime.interfaces import CoreAllocation, Feeds
from exporter.system.gpu import Gpu


class PyTorch:
    batch = 1
    nms = None

    def __init__(self, model: Path | Checkpoint, imgsz: int | Size | None, gpu: Gpu | None = None) -> None:
        checkpoint = model if isinstance(model, Checkpoint) else load_checkpoint(model)
        self.description = f"PyTorch on {gpu.name if gpu else 'the CPU'}"
        self.names, self.task = checkpoint.names, checkpoint.head.task
        self.output_spec = checkpoint.head.output_spec
        self.num_classes: int | None = checkpoint.head.num_classes
        self.size = checkpoint.resolve_input_size(imgsz)
        if gpu is None:
            check_host_memory(checkpoint.head, (1, *self.size))
        self._head, self._input_spec = checkpoint.head, checkpoint.preprocessing
        self._device = torch.device("cuda", gpu.index) if gpu else torch.device("cpu")
        self._network = checkpoint.network.fuse_batch_norm().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def prepare_feeds(self, images: Sequence[Image], conf_thres: float) -> Feeds:
        return {"images": self._input_spec.make_tensor(images, self.size)}

    def run_inference(
        self, feeds: Feeds, conf_thres: float, images: int, cores: CoreAllocation
    ) -> Sequence[ImageOutput]:
        tensor = torch.from_numpy(feeds["images"]).to(self._device, memory_format=torch.channels_last)
        if torch.get_num_threads() != cores.core_count // cores.stream_count:  # OpenMP counts per calling thread
            torch.set_num_threads(cores.core_count // cores.stream_count)
        with torch.inference_mode(), disable_tf32() if tensor.is_cuda else contextlib.nullcontext():
            values = [output.cpu().numpy() for output in self._network(tensor)]
        return self.output_spec.read_batch_outputs(self._head.decode_batch(values, conf_thres), self.size)
