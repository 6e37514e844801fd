"""A trained network and its metadata."""

import copy
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from exporter.core.boxes import Floats, Size
from exporter.core.head import Head
from exporter.core.hyperparameters import LossSettings
from exporter.core.input_spec import LETTERBOX, InputSpec
from exporter.core.letterbox import round_size
from exporter.core.shape_limits import check_input_shape, check_model_shape
from exporter.model.network import Network


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    """In FP32 and evaluation mode, with the layers as they were trained."""
    head: Head
    names: tuple[str, ...]
    imgsz: Size
    """The training size, or 640 where the file does not record it."""
    weights: Literal["ema", "model"]
    sha256: str = ""
    """The hash of the source file."""
    loss: LossSettings = field(default_factory=LossSettings)
    """The training settings, with defaults for those that the file does not record."""
    preprocessing: InputSpec = LETTERBOX
    notes: list[str] = field(default_factory=list)
    """How loading changed the model, for the summary of an export."""
    fitness: float | None = None
    """The best validation fitness of its training run, if the file records it."""

    def resolve_input_size(self, imgsz: int | Size | None, batch_size: int | None = None) -> Size:
        """Return `imgsz`, or else the training size, rounded up to the stride. Raises `InputError` past the limits."""
        check_input_shape(imgsz, batch_size)
        size = round_size(imgsz or self.imgsz, self.head.max_stride)
        check_model_shape(self.head, (batch_size or 1, *size), None if imgsz else "the checkpoint's training size")
        return size

    def predict(self, images: Floats) -> Floats:
        """Return the first output: the decoded rows, or a classifier's logits."""
        return self.compute_outputs(images)[0]

    def compute_outputs(self, images: Floats, *, float64: bool = False) -> list[Floats]:
        """Compute the reference outputs for `images` in PyTorch, which an export must reproduce."""
        network, tensor = self.network, torch.from_numpy(images).to(next(self.network.parameters()).device)
        if float64:
            network, tensor = copy.deepcopy(network).double(), tensor.double()
        with torch.inference_mode():
            values = [output.float().cpu().numpy() for output in network(tensor)]
        return [np.stack(output) for output in self.head.decode_batch(values)]
