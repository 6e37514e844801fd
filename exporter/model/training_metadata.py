"""The metadata of a pickled checkpoint: class names, image size, loss settings and a classifier's transforms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from exporter.core.head import Head
from exporter.core.hyperparameters import LossSettings
from exporter.core.input_spec import IMAGENET, LETTERBOX, InputSpec
from exporter.core.letterbox import DEFAULT_SIZE
from exporter.core.registry import TASKS
from exporter.model.network import Network
from exporter.model.trained import Checkpoint
from exporter.model.unpickler import PickledObject

TORCHVISION_TRANSFORMS = {
    *(
        f"torchvision.transforms.transforms.{name}"
        for name in ("Compose", "Resize", "CenterCrop", "ToTensor", "Normalize")
    ),
    "torchvision.transforms.functional.InterpolationMode",
}
"""The classes that a classifier's pickled preprocessing may name."""


@dataclass(frozen=True)
class TrainingMetadata:
    """Any field may be missing or stale."""

    weights: Literal["ema", "model"]
    names: tuple[str, ...]
    options: object
    hyp: object
    transforms: Sequence[Mapping[str, Any]]
    """The attributes of each transform."""

    def get_image_size(self, default: int = DEFAULT_SIZE) -> int:
        sides = [transform.get("h") for transform in self.transforms]
        sides += [self.options.get("imgsz")] if isinstance(self.options, dict) else []
        return next((side for side in sides if isinstance(side, int) and side > 0), default)


def select_weights(content: object, ema: bool) -> tuple[dict[str, Any], Literal["ema", "model"]]:
    """Return the entries of the unpickled `content`, and the key of the model to load."""
    entries = content if isinstance(content, dict) else {"model": content}
    return entries, "ema" if ema and entries.get("ema") is not None else "model"


def read_transforms(model: PickledObject) -> list[dict[str, Any]]:
    """Return the attributes of each step of a classifier's stored preprocessing."""
    composition = model.state.get("transforms")
    return [transform.state for transform in composition.state.get("transforms", [])] if composition else []


def make_checkpoint(
    network: Network, head: Head, metadata: TrainingMetadata, sha256: str, remarks: list[str]
) -> Checkpoint:
    names = metadata.names if len(metadata.names) == head.num_classes else tuple(map(str, range(head.num_classes)))
    side = metadata.get_image_size(TASKS[head.task].default_size)
    input_spec = LETTERBOX if head.output_spec.has_boxes else _parse_normalization(metadata.transforms)
    loss = _parse_loss_settings(metadata.hyp)
    return Checkpoint(network, head, names, (side, side), metadata.weights, sha256, loss, input_spec, remarks)


def _parse_normalization(transforms: Sequence[Mapping[str, Any]]) -> InputSpec:
    for transform in transforms:
        if "mean" in transform:
            mean, deviation = (
                tuple(np.broadcast_to(transform[key], 3).astype(float).tolist()) for key in ("mean", "std")
            )
            return replace(IMAGENET, mean=mean, deviation=deviation)
    return replace(IMAGENET, mean=LETTERBOX.mean, deviation=LETTERBOX.deviation) if transforms else IMAGENET


def _parse_loss_settings(hyp: object) -> LossSettings:
    """Read the gains unchanged: the stored values are already scaled for the levels, classes and image size."""
    stored = hyp if isinstance(hyp, dict) else {}
    names = LossSettings.__dataclass_fields__
    return LossSettings(**{name: float(stored[name]) for name in names if isinstance(stored.get(name), int | float)})
