"""Narrow anchor-free models with every kind of block, saved as the `ultralytics` package saves them."""

import copy
from functools import cache

import torch
from torch import nn

from exporter.core.letterbox import to_tensor
from exporter.core.synthetic_images import make_synthetic_image
from exporter.families.anchor_free import attention_blocks as attention
from exporter.families.anchor_free import blocks
from exporter.families.anchor_free.classes import BLOCKS
from exporter.families.anchor_free.head import AnchorFreeHead
from exporter.families.anchor_free.head_layer import Detect
from exporter.model import blocks as shared
from exporter.model.network import Network
from tests.support.checkpoints import NAMES, Model, make_foreign_class, save_checkpoint

GENERATIONS = ("v8", "v9", "v10", "12", "26")
WIDTH, HALF = 16, 8
STRIDES = (8, 16, 32)


def make_conv(inputs=WIDTH, outputs=WIDTH, kernel=1, stride=1, groups=1, act=True):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return shared.Conv(conv, nn.SiLU() if act else nn.Identity(), nn.BatchNorm2d(outputs, 1e-3))


def make_bottleneck(first=None):
    return shared.Bottleneck(first or make_conv(HALF, HALF, 3), make_conv(HALF, HALF, 3), add=True)


def make_c2f(member, inputs=WIDTH):
    return blocks.C2f(make_conv(inputs), make_conv(3 * HALF), nn.ModuleList([member]))


def make_attention(**settings):
    qkv = make_conv(HALF, 2 * (2 * settings.get("key_dim", 4) + 4), act=False)
    pe = make_conv(HALF, HALF, 3, groups=HALF, act=False)
    return attention.Attention(qkv, make_conv(HALF, HALF, act=False), pe, num_heads=2, head_dim=4, **settings)


def make_feedforward():
    return nn.Sequential(make_conv(HALF), make_conv(WIDTH, HALF, act=False))


def make_rep_conv():
    branches = (make_conv(HALF, HALF, kernel, act=False) for kernel in (3, 1))
    return blocks.RepConv(nn.SiLU(), None, *branches, bn=nn.BatchNorm2d(HALF))


def make_stage_layers(generation):
    """Return a layer that halves the size, a block for stride 16, and one for stride 32."""
    strided_conv, pool = make_conv(kernel=3, stride=2), nn.MaxPool2d(5, 1, 2)
    if generation == "v8":
        c2 = blocks.C2(make_conv(), make_conv(), make_bottleneck())
        return strided_conv, c2, shared.SPPF(make_conv(WIDTH, HALF), pool, make_conv(4 * HALF))
    if generation == "v9":
        return (
            blocks.ADown(make_conv(HALF, HALF, 3, 2), make_conv(HALF, HALF)),
            blocks.ELAN(make_conv(), make_bottleneck(make_rep_conv()), make_conv(HALF, HALF, 3), make_conv(4 * HALF)),
            blocks.SPPELAN(make_conv(WIDTH, HALF), pool, copy.copy(pool), copy.copy(pool), make_conv(4 * HALF)),
        )
    if generation == "v10":
        depthwise = (make_conv(HALF, HALF, kernel, groups=HALF, act=False) for kernel in (7, 3))
        cib = blocks.CIB(nn.Sequential(blocks.RepVGGDW(nn.SiLU(), *depthwise), make_conv(HALF, HALF)), add=True)
        return (
            blocks.SCDown(make_conv(), make_conv(kernel=3, stride=2, groups=WIDTH, act=False)),
            make_c2f(cib),
            attention.PSA(make_conv(), make_conv(), make_attention(key_dim=2), make_feedforward()),
        )
    if generation == "12":
        members = nn.ModuleList([attention.ABlock(make_attention(area=4), make_feedforward())])
        a2c2f = attention.A2C2f(make_conv(WIDTH, HALF), make_conv(), members, nn.Parameter(torch.rand(WIDTH)))
        return blocks.AConv(strided_conv), a2c2f, make_c2f(make_bottleneck())
    psa_block = attention.PSABlock(make_attention(key_dim=2), make_feedforward(), add=True)
    sppf = shared.SPPF(make_conv(WIDTH, HALF, act=False), pool, make_conv(3 * HALF), n=2, add=True)
    return strided_conv, sppf, attention.C2PSA(make_conv(), make_conv(), psa_block)


def make_branch(outputs):
    return nn.ModuleList(
        nn.Sequential(make_conv(kernel=3), make_conv(kernel=3), nn.Conv2d(WIDTH, outputs, 1)) for _ in STRIDES
    )


@cache
def make_random_detector(generation="v8", classes=3):
    """Create a model with FP16-exact weights, input-dependent outputs and some rows above the default threshold."""
    torch.manual_seed(0)
    head = AnchorFreeHead(STRIDES, classes, 1 if generation == "26" else 16)
    downsample, middle_block, last_block = make_stage_layers(generation)
    branches = {
        prefix + name: make_branch(outputs)
        for prefix in (("", "one2one_") if generation in ("v10", "26") else ("",))
        for name, outputs in (("cv2", 4 * head.bin_count), ("cv3", classes))
    }
    stem = [make_conv(inputs, WIDTH, 3, 2) for inputs in (3, WIDTH, WIDTH)]
    layers = [*stem, make_c2f(make_bottleneck()), downsample, middle_block, copy.deepcopy(downsample), last_block]
    sources = list(range(-1, 7))
    if generation == "v9":
        layers += [blocks.CBLinear(nn.Conv2d(WIDTH, HALF + WIDTH, 1), (HALF, WIDTH)), blocks.CBFuse([1]), nn.Identity()]
        sources += [7, [8, 5], 9]
    else:
        layers += [nn.Upsample(scale_factor=2), shared.Concat(1), make_c2f(make_bottleneck(), 2 * WIDTH)]
        sources += [7, [8, 5], 9]
    network = Network([*layers, Detect(**branches)], [*sources, [3, 10, 7]])
    normalize_outputs(network, [(name, level[-1]) for name, branch in branches.items() for level in branch], head)
    return Model(network.half().float().eval(), head)


@torch.no_grad()
def normalize_outputs(network, last_convs, head):
    """Set the BatchNorm statistics, and give each of the `last_convs` logits of a realistic mean and deviation."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.3, 0.6)
            layer.bias.uniform_(0.3, 0.9)
    outputs = {}
    hooks = [
        conv.register_forward_hook(lambda conv, _, output: outputs.update({conv: output})) for _, conv in last_convs
    ]
    network(torch.from_numpy(to_tensor([make_synthetic_image(index, (256, 256)) for index in range(4)], (256, 256))))
    for hook, (name, conv) in zip(hooks, last_convs, strict=True):
        hook.remove()
        scale = (0.5 if name.endswith("cv2") else 1) / outputs[conv].std(dim=(0, 2, 3))
        conv.weight *= scale[:, None, None, None]
        conv.bias.copy_((conv.bias - outputs[conv].mean(dim=(0, 2, 3))) * scale)
        if name.endswith("cv3"):
            conv.bias -= 3
        elif name.endswith("cv2"):
            conv.bias += 2 if head.bin_count == 1 else -0.5 * torch.arange(head.bin_count).repeat(4)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.03


def to_package_tree(model, names=NAMES, old_paths=False):
    """Convert `model` to the package's module tree. This relabels its blocks, so it is no reference for them."""
    network = copy.deepcopy(model.network)
    class_names = {
        block_type: name for name, block_type in reversed(BLOCKS.items()) if name.count(".") == 4 - old_paths
    }
    for module in network.modules():
        if type(module).__module__.startswith("exporter.") and module is not network:
            module.__class__ = make_foreign_class(class_names[type(module)])
    for index, (layer, source) in enumerate(zip(network.model, network.sources, strict=True)):
        layer.i, layer.f = index, -1 if source == index - 1 else source
    detect = network.model[-1]
    detect.stride = torch.tensor(model.head.strides).float()
    if model.head.bin_count > 1:
        detect.dfl = make_foreign_class("ultralytics.nn.modules.block.DFL")()
        detect.dfl.conv = nn.Conv2d(model.head.bin_count, 1, 1, bias=False)
        detect.dfl.conv.weight.data[0, :, 0, 0] = torch.arange(model.head.bin_count)
    tree = make_foreign_class("ultralytics.nn.tasks.DetectionModel")()
    tree.model, tree.names = nn.Sequential(*network.model), dict(enumerate(names))
    return tree.half()


def save_package_checkpoint(path, tree, **entries):
    return save_checkpoint(path, tree, **{"opt": None, "train_args": {"imgsz": 128}} | entries)
