"""Checkpoints that are wrapped, take other than 3 channels, or come from YOLOv5's first releases."""

import copy
import os

import cv2
import numpy as np
import onnx
import pytest
import torch
from torch import nn

from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import InputError
from exporter.evaluation.known_answer import make_probe_input
from exporter.export import export
from exporter.graph.core import Graph, declare_tensor
from exporter.model import blocks
from exporter.model.checkpoint import load_checkpoint
from exporter.runtime import Detector
from tests.model.test_checkpoint import PickledCall, compute_logits
from tests.support.checkpoints import Model, make_foreign_class, make_random_classifier, save_checkpoint, to_upstream
from tests.support.checks import assert_same_detections, run_onnx

pytestmark = pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")


def wrap_in_auto_shape(tree):
    wrapper = make_foreign_class("models.common.AutoShape")()
    wrapper.model = tree
    return wrapper


def wrap_in_multi_backend(tree):
    """Upstream's class copies its constructor's local variables, `self` included, into its attributes."""
    wrapper = make_foreign_class("models.common.DetectMultiBackend")()
    wrapper.model = tree
    local_variables = {
        "self": wrapper,
        "model": tree,
        "attempt_load": make_foreign_class("models.experimental.attempt_load"),
    }
    vars(wrapper).update(local_variables, device=torch.device("cpu"), names=tree.names)
    return wrapper


@pytest.mark.parametrize(
    "wrap",
    [
        wrap_in_auto_shape,
        wrap_in_multi_backend,
        nn.DataParallel,
        lambda tree: wrap_in_auto_shape(wrap_in_multi_backend(tree)),
    ],
)
def test_wrapped_model_loads(model, tmp_path, wrap):
    checkpoint = load_checkpoint(save_checkpoint(tmp_path / "x.pt", wrap(to_upstream(model))))
    assert (checkpoint.head, checkpoint.names) == (model.head, ("cat", "dog", "bird"))
    assert torch.equal(compute_logits(checkpoint.network), compute_logits(model.network))


def test_wrapper_names_take_precedence(model, tmp_path):
    wrapper = nn.DataParallel(to_upstream(model))
    wrapper.names = ["a", "b", "c"]
    assert load_checkpoint(save_checkpoint(tmp_path / "x.pt", wrapper)).names == ("a", "b", "c")


def test_wrapper_with_extra_layers_is_rejected(model, tmp_path):
    wrapper = wrap_in_auto_shape(to_upstream(model))
    wrapper.stem = nn.Conv2d(3, 3, 1)
    with pytest.raises(InputError, match="also has stem"):
        load_checkpoint(save_checkpoint(tmp_path / "x.pt", wrapper))


def make_stem_variant(model, channel_count, focus=False):
    torch.manual_seed(0)
    network = copy.deepcopy(model.network)
    stem = network.model[0]
    width = stem.conv.out_channels
    if focus:
        stem.conv = nn.Conv2d(4 * channel_count, width, 3, padding=1, bias=False)
        network.model[0] = blocks.Focus(stem)
    else:
        stem.conv = nn.Conv2d(channel_count, width, 6, 2, 2, bias=False)
    return Model(network.half().float().eval(), model.head), stem.conv


def predict_rows(model, tensor):
    with torch.no_grad():
        return model.head.decode_maps([level[0].numpy() for level in model.network(torch.from_numpy(tensor))])


@pytest.mark.parametrize("focus", [False, True])
def test_one_channel_model_receives_grayscale_input(model, tmp_path, focus):
    variant, _ = make_stem_variant(model, 1, focus)
    weights, tensor = save_checkpoint(tmp_path / "x.pt", to_upstream(variant)), make_probe_input((128, 128))
    grayscale = cv2.cvtColor(np.ascontiguousarray(tensor[0].transpose(1, 2, 0)), cv2.COLOR_RGB2GRAY)
    report = export(weights, include=["onnx"])
    rows = run_onnx(report.onnx, tensor)[0]
    np.testing.assert_allclose(rows, predict_rows(variant, grayscale[None, None]), rtol=1e-3, atol=1e-3)
    assert "converted to grayscale" in report.notes[0]


@pytest.mark.parametrize("focus", [False, True])
def test_unused_fourth_channel_is_dropped(model, tmp_path, focus):
    variant, conv = make_stem_variant(model, 4, focus)
    conv.weight.data[:, 3::4] = 0
    checkpoint, tensor = (
        load_checkpoint(save_checkpoint(tmp_path / "x.pt", to_upstream(variant))),
        make_probe_input((128, 128)),
    )
    expected = predict_rows(variant, np.concatenate([tensor, tensor[:, :1]], axis=1))
    np.testing.assert_allclose(checkpoint.predict(tensor)[0], expected, rtol=1e-3, atol=1e-3)
    assert "4 input channels" in checkpoint.notes[0]


@pytest.mark.parametrize("channel_count", [2, 4, 6])
def test_non_rgb_channels_are_rejected(model, tmp_path, channel_count):
    variant, _ = make_stem_variant(model, channel_count)
    with pytest.raises(InputError, match=f"uses {channel_count} input channels"):
        load_checkpoint(save_checkpoint(tmp_path / "x.pt", to_upstream(variant)))


def test_one_channel_classifier_without_normalization_is_rejected(tmp_path):
    variant, _ = make_stem_variant(make_random_classifier(), 1)
    with pytest.raises(InputError, match="how to normalize"):
        load_checkpoint(save_checkpoint(tmp_path / "x.pt", to_upstream(variant)))


def test_one_channel_onnx_file_receives_grayscale_input(onnx_file, tmp_path, caplog):
    graph = Graph.from_model(onnx.load(onnx_file))
    graph.constants["model.0.conv.1"] = graph.constants["model.0.conv.1"].sum(axis=1, keepdims=True)
    graph.inputs = [declare_tensor("images", [1, 1, 128, 128])]
    (tmp_path / "x.onnx").write_bytes(graph.serialize_model())
    image = make_synthetic_image(1, (96, 128))[..., :1].repeat(3, axis=2)
    expected = Detector(onnx_file)(image)
    assert len(expected) > 0
    assert_same_detections(Detector(tmp_path / "x.onnx")(image), expected)
    assert "converted to grayscale" in caplog.text


def convert_to_v1(tree):
    """Store the head's convolutions as layers before a Detect that only decodes, as release v1.0 does."""
    *body, detect = tree.model
    convs = list(detect.m)
    for conv, source in zip(convs, detect.f, strict=True):
        conv.f = source
    del detect.m
    detect.f = [-3, -2, -1]
    tree.model = nn.Sequential(*body, *convs, detect)
    return tree


@pytest.mark.parametrize(
    ("convert", "legacy_format"), [(convert_to_v1, False), (convert_to_v1, True), (copy.copy, True)]
)
def test_v1_head_and_legacy_format_load(model, tmp_path, convert, legacy_format):
    checkpoint = load_checkpoint(
        save_checkpoint(tmp_path / "x.pt", convert(to_upstream(model)), legacy_format=legacy_format)
    )
    assert checkpoint.head == model.head
    assert torch.equal(compute_logits(checkpoint.network), compute_logits(model.network))


def test_legacy_format_executes_no_code(model, tmp_path):
    call = PickledCall(os.mkdir, str(tmp_path / "executed"))
    with pytest.raises(InputError, match=r"\.mkdir"):
        load_checkpoint(save_checkpoint(tmp_path / "x.pt", to_upstream(model), legacy_format=True, extra=call))
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("length", [20, 5000, -1])
def test_truncated_legacy_file_is_rejected(model, tmp_path, length):
    path = save_checkpoint(tmp_path / "x.pt", to_upstream(model), legacy_format=True)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="the file is truncated"):
        load_checkpoint(path)


@pytest.mark.parametrize("name", ["v1.0_resaved", "v2.0_legacy_format"])
def test_real_v1_and_v2_checkpoints_export(real, tmp_path, name):
    weights = real / f"odd/{name}.pt"
    report = export(weights, imgsz=128, include=["onnx"], output_dir=tmp_path)
    assert dict(zip(report.manifest.head.strides, report.manifest.head.anchors, strict=True))[8][0] == (10, 13)
