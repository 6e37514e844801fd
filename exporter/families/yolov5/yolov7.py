"""Loading YOLOv7, whose checkpoints have YOLOv5's module paths, wiring and decode."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from exporter.families.yolov5 import yolov7_blocks
from exporter.families.yolov5.head import Yolov5Head
from exporter.model.network import Detect, Source
from exporter.model.rebuild import BlockTable, UnsupportedModelError, get_children, read_tensor
from exporter.model.unpickler import PickledObject

BLOCKS: BlockTable = {
    "models.common.DownC": yolov7_blocks.DownC,
    "models.common.MP": yolov7_blocks.Pool,
    "models.common.ReOrg": yolov7_blocks.ReOrg,
    "models.common.RepConv": yolov7_blocks.RepConv,
    "models.common.SP": yolov7_blocks.Pool,
    "models.common.SPPCSPC": yolov7_blocks.SPPCSPC,
    "models.common.Shortcut": yolov7_blocks.Shortcut,
}
HEAD_CLASSES = {"models.yolo.IDetect", "models.yolo.IAuxDetect"}
CLASSES = {*HEAD_CLASSES, "models.common.ImplicitA", "models.common.ImplicitM"}


def is_yolov7(layers: Sequence[PickledObject]) -> bool:
    """Go by the layers: the released YOLOv7 weights end in a plain Detect."""
    return any(layer.kind in BLOCKS or layer.kind in HEAD_CLASSES for layer in layers)


def to_plain_head(record: PickledObject) -> PickledObject:
    """Return the record of a Detect: `record` without its implicit layers and its auxiliary convolutions."""
    plain = PickledObject()
    children = {name: child for name, child in get_children(record).items() if name not in ("ia", "im", "m2")}
    plain.kind, plain.state = "models.yolo.Detect", record.state | {"_modules": children}
    return plain


@torch.no_grad()
def fold_implicit_layers(head: Detect, record: PickledObject) -> Detect:
    """Fold the addend `a` and the factor `g` of each level into its convolution: g (W (x + a) + b).

    A head that was saved after fusing still has both, but has folded them and has replaced its `forward`.
    """
    if "forward" in record.state:
        return head
    addends, factors = (
        [read_tensor(layer, "implicit", f"the head's {name}").flatten() for layer in get_children(layers).values()]
        for name, layers in ((name, get_children(record)[name]) for name in ("ia", "im"))
    )
    convs: Any = head.m
    for conv, addend, factor in zip(convs, addends, factors, strict=True):
        conv.bias.add_(conv.weight.flatten(1) @ addend).mul_(factor)
        conv.weight.mul_(factor[:, None, None, None])
    return head


def remove_auxiliary_branch(layers: list[Any], sources: list[Source]) -> None:
    """Drop the head's inputs that only training reads, and replace the layers that only feed them by Identity."""
    sources[-1] = np.ravel(sources[-1])[: len(layers[-1].m)].tolist()
    used_indices = {len(layers) - 1}
    for index in reversed(range(len(layers))):
        if index in used_indices:
            used_indices.update(np.ravel(sources[index]).tolist())
        else:
            layers[index], sources[index] = nn.Identity(), index - 1


def convert_head(head: Yolov5Head, record: PickledObject) -> Yolov5Head:
    """Take the anchors from `anchor_grid`, which YOLOv7's decode reads. Its `anchors` may be in another order."""
    anchors = np.array(record.state["_buffers"]["anchor_grid"], np.float64).reshape(np.shape(head.anchors))
    if not (np.isfinite(anchors) & (anchors >= 0)).all():
        raise UnsupportedModelError(f"the head's anchor_grid must be finite and >= 0, got {anchors.tolist()}")
    return replace(head, anchors=tuple(tuple((w, h) for w, h in level) for level in anchors.tolist()), is_yolov7=True)
