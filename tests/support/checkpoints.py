"""Small checkpoints in upstream's format: pickled module trees, with classes from a `models` package."""

import copy
import dataclasses
import sys
import types
from dataclasses import dataclass
from unittest import mock

import torch
from torch import nn

from exporter.core.letterbox import to_tensor
from exporter.core.synthetic_images import make_synthetic_image
from exporter.families.yolov5.architectures import Architecture
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.model import activations, blocks
from exporter.model.network import Network

NAMES = ["cat", "dog", "bird"]


@dataclass
class Model:
    network: Network
    head: Yolov5Head


def make_random_model(classes=3, seed=0, width=0.0625, levels=3, head=None):
    """Create a model with FP16-exact weights, input-dependent outputs and some rows above the default threshold."""
    torch.manual_seed(seed)
    architecture = Architecture(0.33, width, levels)
    head = head or architecture.create_head(classes)
    network = architecture.create_network(head)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.3, 0.6)
                layer.bias.uniform_(0.3, 0.9)
        level_logits = network(
            torch.from_numpy(to_tensor([make_synthetic_image(index, (256, 256)) for index in range(4)], (256, 256)))
        )
        for conv, logits in zip(network.model[-1].m, level_logits, strict=True):
            deviation = logits.std(dim=(0, 2, 3))
            conv.weight /= deviation[:, None, None, None]
            conv.bias.copy_((conv.bias - logits.mean(dim=(0, 2, 3))) / deviation)
            conv.bias[OBJECTNESS :: head.row_length] -= 2
    return Model(network.half().float().eval(), head)


def make_random_segmenter(classes=3, masks=8):
    head = dataclasses.replace(Architecture(0.33, 0.0625, 3).create_head(classes), num_masks=masks)
    model = make_random_model(head=head)
    detect = model.network.model[-1]
    width = detect.m[0].in_channels
    detect.proto = blocks.Proto(
        _make_conv(width, 16, 3), nn.Upsample(scale_factor=2), _make_conv(16, 16, 3), _make_conv(16, masks, 1)
    )
    return Model(model.network.half().float().eval(), head)


def make_random_classifier(classes=7):
    backbone = list(make_random_model().network.model[:9])
    classify = blocks.Classify(_make_conv(64, 32, 1), nn.AdaptiveAvgPool2d(1), nn.Dropout(0.5), nn.Linear(32, classes))
    classify.linear.weight.data *= 20
    return Model(Network([*backbone, classify], range(-1, 9)).half().float().eval(), Yolov5Head((), (), classes, 32))


def _make_conv(in_channels, out_channels, kernel_size):
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return blocks.Conv(conv, nn.SiLU(), nn.BatchNorm2d(out_channels))


def make_foreign_class(name, base=nn.Module):
    """Return an empty class that pickles under the qualified `name`."""
    module, _, name = name.rpartition(".")
    return _FOREIGN_CLASSES.setdefault((module, name), type(name, (base,), {"__module__": module}))


_FOREIGN_CLASSES = {}
_UPSTREAM_CLASS_NAMES = {
    blocks.Bottleneck: "models.common.Bottleneck",
    blocks.BottleneckCSP: "models.common.BottleneckCSP",
    blocks.C3: "models.common.C3",
    blocks.Classify: "models.common.Classify",
    blocks.Concat: "models.common.Concat",
    blocks.Contract: "models.common.Contract",
    blocks.Conv: "models.common.Conv",
    blocks.Expand: "models.common.Expand",
    blocks.Focus: "models.common.Focus",
    blocks.GhostBottleneck: "models.common.GhostBottleneck",
    blocks.GhostConv: "models.common.GhostConv",
    blocks.Proto: "models.common.Proto",
    blocks.SPP: "models.common.SPP",
    blocks.SPPF: "models.common.SPPF",
    blocks.TransformerBlock: "models.common.TransformerBlock",
    blocks.TransformerLayer: "models.common.TransformerLayer",
    blocks.MixConv2d: "models.experimental.MixConv2d",
    activations.AconC: "utils.activations.AconC",
    activations.FReLU: "utils.activations.FReLU",
    activations.MetaAconC: "utils.activations.MetaAconC",
}


def to_upstream(model, names=NAMES):
    """Convert `model` to upstream's module tree. This relabels its blocks, so it is no reference for their results."""
    network, head = copy.deepcopy(model.network), model.head
    for module in network.modules():
        if type(module).__module__ in (blocks.__name__, activations.__name__):
            module.__class__ = make_foreign_class(_UPSTREAM_CLASS_NAMES[type(module)])
    for index, (layer, source) in enumerate(zip(network.model, network.sources, strict=True)):
        layer.i, layer.f = index, -1 if source == index - 1 else source
    detect = network.model[-1]
    if head.strides:
        detect.__class__ = make_foreign_class("models.yolo.Segment" if head.num_masks else "models.yolo.Detect")
        detect.nc, detect.stride = head.num_classes, torch.tensor(head.strides).float()
        detect.register_buffer("anchors", torch.tensor(head.anchors) / detect.stride[:, None, None])
    kind = {"detect": "Detection", "segment": "Segmentation", "classify": "Classification"}[head.task]
    tree = make_foreign_class(f"models.yolo.{kind}Model")()
    tree.model, tree.names = nn.Sequential(*network.model), names
    return tree.half()


def save_checkpoint(path, tree, imgsz=128, legacy_format=False, **entries):
    """Save `tree` as upstream does. The foreign classes are importable only during this call."""
    modules = {}
    for (module, name), cls in _FOREIGN_CLASSES.items():
        parts = module.split(".")
        for depth in range(1, len(parts) + 1):
            modules.setdefault(".".join(parts[:depth]), types.ModuleType(".".join(parts[:depth])))
        setattr(modules[module], name, cls)
    with mock.patch.dict(sys.modules, modules):
        torch.save(
            {"model": tree, "ema": None, "opt": {"imgsz": imgsz}, **entries},
            path,
            _use_new_zipfile_serialization=not legacy_format,
        )
    return path
