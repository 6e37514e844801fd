"""Each pickled YOLOv5 class against its formula, and the rare blocks from a checkpoint to a verified graph."""

import copy
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional

from exporter.export import export
from exporter.families.yolov5.block_table import BODY_BLOCKS
from exporter.model import activations, blocks
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.model.rebuild import TORCH_CLASSES, rebuild_module
from exporter.model.unpickler import read_pickle
from exporter.runtime import Detector
from tests.support.checkpoints import make_foreign_class, save_checkpoint, to_upstream


def make_convs(**in_channels):
    """Create a 1x1 convolution with 4 output channels for each keyword, so that swapped children change the result."""
    return {name: nn.Conv2d(count, 4, 1) for name, count in in_channels.items()}


def make_batch_norm(channel_count):
    layer = nn.BatchNorm2d(channel_count)
    for tensor in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        tensor.uniform_(0.3, 2)
    return layer


def make_slopes(*names):
    return {name: nn.Parameter(torch.rand(1, 4, 1, 1) * 2) for name in names}


def concatenate_channels(*tensors):
    return torch.cat(tensors, 1)


def max_pool(x, size):
    return functional.max_pool2d(x, size, 1, size // 2)


def compute_acon(x, p1, p2, beta):
    """Compute the smooth maximum as the softmax-weighted mean of both lines."""
    lines = torch.stack([p1 * x, p2 * x])
    return (lines * (beta * lines).softmax(0)).sum(0)


def compute_transformer_block(block, x):
    tokens = torch.einsum("nchw->hwnc", block.conv(x)).reshape(36, 2, 4)
    return torch.einsum("hwnc->nchw", block.tr(tokens + block.linear(tokens)).reshape(6, 6, 2, 4))


def compute_transformer_layer(block, tokens):
    attended = tokens + block.ma(block.q(tokens), block.k(tokens), block.v(tokens))[0]
    return attended + block.fc2(block.fc1(attended))


# Class names, their pickled attributes, and the expected output. None of these is derived from the code under test.
BLOCK_CASES = [
    (
        ["models.common.Conv", "models.common.DWConv"],
        lambda: make_convs(conv=4) | {"bn": make_batch_norm(4), "act": nn.SiLU()},
        lambda block, x: functional.silu(block.bn(block.conv(x))),
    ),
    (
        ["models.common.Bottleneck", "models.common.CrossConv", "models.experimental.CrossConv"],
        lambda: make_convs(cv1=4, cv2=4) | {"add": True},
        lambda block, x: x + block.cv2(block.cv1(x)),
    ),
    (
        ["models.common.Bottleneck"],
        lambda: make_convs(cv1=4, cv2=4) | {"add": False},
        lambda block, x: block.cv2(block.cv1(x)),
    ),
    (
        [f"models.common.{name}" for name in ("C3", "C3x", "C3TR", "C3SPP", "C3Ghost")],
        lambda: make_convs(cv1=4, cv2=4, cv3=8, m=4),
        lambda block, x: block.cv3(concatenate_channels(block.m(block.cv1(x)), block.cv2(x))),
    ),
    (
        ["models.common.BottleneckCSP"],
        lambda: make_convs(cv1=4, cv2=4, cv3=4, cv4=8, m=4) | {"bn": make_batch_norm(8), "act": nn.SiLU()},
        lambda block, x: block.cv4(
            functional.silu(block.bn(concatenate_channels(block.cv3(block.m(block.cv1(x))), block.cv2(x))))
        ),
    ),
    (
        ["models.common.SPP"],
        lambda: make_convs(cv1=4, cv2=12) | {"m": nn.ModuleList([nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(5, 1, 2)])},
        lambda block, x: block.cv2(concatenate_channels(*(max_pool(block.cv1(x), size) for size in (1, 3, 5)))),
    ),
    (
        ["models.common.SPPF"],
        lambda: make_convs(cv1=4, cv2=16) | {"m": nn.MaxPool2d(3, 1, 1)},
        lambda block, x: block.cv2(concatenate_channels(*(max_pool(block.cv1(x), size) for size in (1, 3, 5, 7)))),
    ),
    (
        ["models.common.Focus"],
        lambda: make_convs(conv=16),
        lambda block, x: block.conv(torch.einsum("ncyixj->njicyx", x.view(2, 4, 3, 2, 3, 2)).flatten(1, 3)),
    ),
    (
        ["models.common.Contract"],
        lambda: {"gain": 2},
        lambda _, x: torch.einsum("ncyixj->nijcyx", x.view(2, 4, 3, 2, 3, 2)).flatten(1, 3),
    ),
    (
        ["models.common.GhostConv", "models.experimental.GhostConv"],
        lambda: make_convs(cv1=4, cv2=4),
        lambda block, x: concatenate_channels(block.cv1(x), block.cv2(block.cv1(x))),
    ),
    (
        ["models.common.GhostBottleneck", "models.experimental.GhostBottleneck"],
        lambda: make_convs(conv=4, shortcut=4),
        lambda block, x: block.conv(x) + block.shortcut(x),
    ),
    (
        ["models.experimental.MixConv2d"],
        lambda: {"m": nn.ModuleList(make_convs(a=4, b=4).values()), "bn": make_batch_norm(8), "act": nn.SiLU()},
        lambda block, x: functional.silu(block.bn(concatenate_channels(block.m[0](x), block.m[1](x)))),
    ),
    (
        ["models.common.Proto"],
        lambda: make_convs(cv1=4, cv2=4, cv3=4) | {"upsample": nn.Upsample(scale_factor=2)},
        lambda block, x: block.cv3(block.cv2(block.cv1(x).repeat_interleave(2, 2).repeat_interleave(2, 3))),
    ),
    (
        ["models.common.Classify"],
        lambda: make_convs(conv=4) | {"pool": nn.AdaptiveAvgPool2d(1), "drop": nn.Dropout(), "linear": nn.Linear(4, 3)},
        lambda block, x: [block.linear(block.conv(x).mean((2, 3)))],
    ),
    (
        ["models.common.TransformerBlock"],
        lambda: make_convs(conv=4) | {"linear": nn.Linear(4, 4), "tr": nn.Linear(4, 4)},
        compute_transformer_block,
    ),
    (
        ["utils.activations.FReLU"],
        lambda: make_convs(conv=4) | {"bn": make_batch_norm(4)},
        lambda block, x: x + (block.bn(block.conv(x)) - x).relu(),
    ),
    (
        ["utils.activations.AconC"],
        lambda: make_slopes("p1", "p2", "beta"),
        lambda block, x: compute_acon(x, block.p1, block.p2, block.beta),
    ),
    (
        ["utils.activations.MetaAconC"],
        lambda: make_slopes("p1", "p2") | make_convs(fc1=4, fc2=4),
        lambda block, x: compute_acon(x, block.p1, block.p2, block.fc2(block.fc1(x.mean((2, 3), True))).sigmoid()),
    ),
    (["utils.activations.SiLU"], dict, lambda _, x: x * x.sigmoid()),
    (["utils.activations.Hardswish"], dict, lambda _, x: x * (x + 3).clamp(0, 6) / 6),
    (
        ["utils.activations.Mish", "utils.activations.MemoryEfficientMish"],
        dict,
        lambda _, x: x * x.exp().log1p().tanh(),
    ),
]


def make_foreign_block(class_name, attributes):
    block = make_foreign_class(class_name)()
    for name, value in attributes.items():
        setattr(block, name, value)
    return block.eval()


def pickle_and_rebuild(module):
    with zipfile.ZipFile(save_checkpoint("block.pt", module)) as archive:
        record = read_pickle(archive, "block/data.pkl", {*TORCH_CLASSES, *BODY_BLOCKS})["model"]
    return rebuild_module(record, "block", BODY_BLOCKS).eval()


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("class_name", "make_attributes", "compute_expected"),
    [pytest.param(name, *functions, id=name) for names, *functions in BLOCK_CASES for name in names],
)
def test_rebuilt_block_matches_formula(class_name, make_attributes, compute_expected):
    block, x = make_foreign_block(class_name, make_attributes()), torch.randn(2, 4, 6, 6) * 2
    torch.testing.assert_close(pickle_and_rebuild(block)(x), compute_expected(block, x))


def test_rebuilt_transformer_layer_matches_formula():
    linears = {name: nn.Linear(4, 4) for name in ("q", "k", "v", "fc1", "fc2")}
    block = make_foreign_block("models.common.TransformerLayer", linears | {"ma": nn.MultiheadAttention(4, 2)})
    tokens = torch.randn(9, 2, 4) * 2
    torch.testing.assert_close(pickle_and_rebuild(block)(tokens), compute_transformer_layer(block, tokens))


@pytest.mark.parametrize(
    "make_layer",
    [
        *(nn.SiLU, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Mish, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh, nn.SELU, nn.GELU),
        lambda: nn.LeakyReLU(0.3),
        lambda: nn.ELU(0.7),
        lambda: nn.GELU("tanh"),
        lambda: nn.PReLU(4, 0.6),
        lambda: nn.ZeroPad2d((0, 1, 2, 3)),
        lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
        lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        lambda: nn.Conv2d(4, 6, (1, 3), (2, 1), (0, 2), 2, groups=2),
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
    ],
)
def test_rebuilt_torch_layer_matches_original(make_layer):
    layer, x = make_layer(), torch.randn(2, 4, 6, 6) * 4
    assert torch.equal(pickle_and_rebuild(layer)(x), layer(x))


def test_rebuilt_depthwise_transposed_convolution_matches_original():
    layer = make_foreign_class("models.common.DWConvTranspose2d", nn.ConvTranspose2d)(4, 4, 2, 2, groups=4)
    x = torch.randn(2, 4, 6, 6)
    assert torch.equal(pickle_and_rebuild(layer)(x), layer(x))


def test_expand_inverts_contract():
    contract, expand = (make_foreign_block(f"models.common.{name}", {"gain": 2}) for name in ("Contract", "Expand"))
    x = torch.rand(2, 3, 4, 6)
    assert torch.equal(pickle_and_rebuild(expand)(pickle_and_rebuild(contract)(x)), x)


def test_acon_interpolates_from_mean_to_maximum_of_two_lines():
    x, p1, p2 = torch.linspace(-2, 2, 9), torch.tensor(1.0), torch.tensor(0.2)
    torch.testing.assert_close(activations.AconC(p1, p2, torch.tensor(0.0))(x), 0.6 * x)
    torch.testing.assert_close(activations.AconC(p1, p2, torch.tensor(99.0))(x), torch.maximum(x, 0.2 * x))


@pytest.mark.parametrize("fp16", [False, True])
def test_rare_blocks_load_serialize_and_export(model, tmp_path, fp16):
    def make_slope():
        return nn.Parameter(torch.rand(1, 8, 1, 1) + 0.2)

    model, convs = copy.deepcopy(model), nn.ModuleList(nn.Conv2d(8, 4, size, padding=size // 2) for size in (1, 3))
    model.network.model[1].act = nn.Sequential(
        *(nn.ELU(0.7), nn.SELU(), nn.GELU(), nn.PReLU(8), nn.Tanh(), nn.Hardsigmoid(), nn.Sigmoid()),
        *(blocks.Contract(2), blocks.Expand(2), blocks.MixConv2d(convs, nn.BatchNorm2d(8), nn.SiLU())),
        activations.FReLU(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8)),
        activations.AconC(make_slope(), make_slope(), make_slope()),
        activations.MetaAconC(make_slope(), make_slope(), nn.Conv2d(8, 4, 1), nn.Conv2d(4, 8, 1)),
    )
    weights = save_checkpoint(tmp_path / "a.pt", to_upstream(model))
    images, checkpoint = torch.rand(1, 3, 64, 64), load_checkpoint(weights)
    (tmp_path / "native.pt").write_bytes(serialize_checkpoint(checkpoint))
    for network in (checkpoint.network, load_checkpoint(tmp_path / "native.pt").network):
        torch.testing.assert_close(network(images), model.network.half().float().eval()(images))
    assert "whole graph" not in Detector(export(weights, fp16=fp16, include=["onnx"]).onnx).backend
