import copy

import numpy as np
import pytest
import torch
from torch import nn

from exporter.core.letterbox import to_tensor
from exporter.errors import InputError
from exporter.export import export
from exporter.families.yolov5.yolov7_blocks import RepConv
from exporter.model.checkpoint import load_checkpoint
from exporter.runtime import Detector
from exporter.training.initial_model import create_initial_model
from exporter.training.settings import Settings
from tests.support.checkpoints import NAMES, make_foreign_class, make_random_model, save_checkpoint, to_upstream
from tests.support.checks import run_onnx

IMAGES = np.random.default_rng(0).random((1, 3, 64, 64), np.float32)


def make_implicit_layers(class_name, channel_counts, center):
    layers = nn.ModuleList(make_foreign_class(f"models.common.{class_name}")() for _ in channel_counts)
    for layer, channel_count in zip(layers, channel_counts, strict=True):
        layer.implicit = nn.Parameter(center + 0.1 * torch.randn(1, channel_count, 1, 1))
    return layers


def to_yolov7(model, names=NAMES):
    """Return the module tree of `model` with an IDetect head."""
    tree = to_upstream(model, names)
    detect = tree.model[-1]
    detect.__class__ = make_foreign_class("models.yolo.IDetect")
    detect.ia = make_implicit_layers("ImplicitA", [conv.in_channels for conv in detect.m], 0)
    detect.im = make_implicit_layers("ImplicitM", [conv.out_channels for conv in detect.m], 1)
    detect.register_buffer("anchor_grid", torch.tensor(model.head.anchors).reshape(3, 1, -1, 1, 1, 2))
    return tree.float()


def test_implicit_layers_are_applied_once(model, tmp_path):
    tree, network = to_yolov7(model), copy.deepcopy(model.network)
    for conv, addend, factor in zip(network.model[-1].m, tree.model[-1].ia, tree.model[-1].im, strict=True):
        conv.register_forward_pre_hook(lambda _, inputs, addend=addend: inputs[0] + addend.implicit)
        conv.register_forward_hook(lambda _, __, output, factor=factor: output * factor.implicit)
    unfused = load_checkpoint(save_checkpoint(tmp_path / "x.pt", tree))
    tree.model[-1].forward = None  # what the bound method of a fused head is read as
    fused = load_checkpoint(save_checkpoint(tmp_path / "fused.pt", tree))
    with torch.no_grad():
        for checkpoint, expected in ((unfused, network), (fused, model.network)):
            images = torch.from_numpy(IMAGES)
            torch.testing.assert_close(checkpoint.network(images), expected(images), atol=1e-4, rtol=0)


def test_anchors_come_from_the_anchor_grid(model, tmp_path):
    tree = to_yolov7(model)
    tree.model[-1].anchors = tree.model[-1].anchors.flip(0)
    assert load_checkpoint(save_checkpoint(tmp_path / "x.pt", tree)).head.anchors == model.head.anchors


def test_auxiliary_branch_is_dropped(model, tmp_path):
    tree = to_yolov7(model)
    expected = load_checkpoint(save_checkpoint(tmp_path / "plain.pt", tree))
    *body, detect = tree.model
    auxiliary = copy.deepcopy(body[1])
    auxiliary.f, detect.f, detect.m2 = 0, [*detect.f, *[len(body)] * 3], copy.deepcopy(detect.m)
    detect.__class__, tree.model = make_foreign_class("models.yolo.IAuxDetect"), nn.Sequential(*body, auxiliary, detect)
    actual = load_checkpoint(save_checkpoint(tmp_path / "x.pt", tree))
    assert isinstance(actual.network.model[-2], nn.Identity)
    np.testing.assert_array_equal(actual.predict(IMAGES), expected.predict(IMAGES))


@pytest.mark.parametrize("groups", [1, 2])
def test_rep_conv_folds_into_one_convolution(groups):
    torch.manual_seed(0)
    dense, pointwise = (
        nn.Sequential(nn.Conv2d(4, 4, kernel, 1, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(4))
        for kernel in (3, 1)
    )
    block, x = RepConv(nn.SiLU(), dense, pointwise, nn.BatchNorm2d(4)), torch.randn(2, 4, 5, 5)
    block(x * 2 + 1)  # updates the statistics
    block.eval()
    expected = nn.functional.silu(dense(x) + pointwise(x) + block.rbr_identity(x))
    block.merge_branches()
    assert [type(child) for child in block.children()] == [nn.Conv2d, nn.SiLU]
    torch.testing.assert_close(block(x), expected)


@pytest.mark.parametrize("nms", [False, True])
def test_confidence_of_a_single_class_is_its_objectness(sample_images, nms, tmp_path):
    weights = save_checkpoint(tmp_path / "x.pt", to_yolov7(make_random_model(classes=1), ["cat"]))
    path, tensor = export(weights, include=["onnx"], nms=nms).onnx, to_tensor(sample_images[:1], (128, 128))
    best_objectness = load_checkpoint(weights).predict(tensor)[0, :, 4].max()
    assert Detector(path)(sample_images[0]).confidence[0] == pytest.approx(best_objectness, abs=1e-5)
    assert nms or run_onnx(path, tensor)[0, :, 5].min() < 0.5


def test_training_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="YOLOv7 model, which can be exported, run and gated, but not trained"):
        create_initial_model(Settings(weights=save_checkpoint(tmp_path / "x.pt", to_yolov7(model))), tuple(NAMES))
