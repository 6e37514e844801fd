import ast
import copy
import hashlib

import numpy as np
import onnx
import pytest
import torch

from exporter.core.letterbox import to_tensor
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import CheckError, InputError
from exporter.evaluation.drift import LIMITS, find_tolerance_violations, get_row_strides, measure_drift
from exporter.export import export
from exporter.export import graph_candidates as candidates
from exporter.graph.core import get_dims, get_opset
from exporter.graph.onnx_file import open_onnx
from exporter.model.checkpoint import load_checkpoint
from tests.support.checkpoints import make_random_model, save_checkpoint, to_upstream
from tests.support.checks import read_directory, run_onnx


def to_onnx(weights, directory, **settings):
    return export(weights, include=["onnx"], output_dir=directory, **settings)


def assert_matches_pytorch(path, weights, shape):
    tensor = to_tensor([make_synthetic_image(5 + index, shape[1:]) for index in range(shape[0])], shape[1:])
    expected = load_checkpoint(weights).predict(tensor)
    np.testing.assert_allclose(run_onnx(path, tensor), expected, rtol=1e-3, atol=1e-3)


def test_file_keeps_upstreams_contract(onnx_file, weights):
    model = onnx.load(onnx_file)
    (images,), (rows,) = model.graph.input, model.graph.output
    assert (images.name, get_dims(images), rows.name, get_dims(rows)) == (
        "images",
        [1, 3, 128, 128],
        "output0",
        [1, 1008, 8],
    )
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert (metadata["stride"], ast.literal_eval(metadata["names"])) == ("32", {0: "cat", 1: "dog", 2: "bird"})
    assert open_onnx(onnx_file).manifest.checkpoint.sha256 == hashlib.sha256(weights.read_bytes()).hexdigest()


def test_dynamic_export_follows_its_input(weights, tmp_path):
    path = to_onnx(weights, tmp_path, dynamic=True).onnx
    for shape in ((1, 96, 160), (2, 160, 96)):
        assert_matches_pytorch(path, weights, shape)
    graph = onnx.load(path).graph
    assert "ScatterND" not in {node.op_type for node in graph.node}
    axes = [[dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in (*graph.input, *graph.output)]
    assert axes == [["batch", "", "height", "width"], ["batch", "anchors", ""]]


def test_rounded_size_is_reported(weights, tmp_path):
    report = to_onnx(weights, tmp_path, imgsz=(720, 1280))
    assert get_dims(onnx.load(report.onnx).graph.output[0]) == [1, 57960, 8]
    assert "720x1280 was rounded up to 736x1280" in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 12, 13, 18, 21])
@pytest.mark.parametrize("fp16", [False, True])
def test_file_has_the_opset_asked_for(weights, tmp_path, opset, fp16):
    assert get_opset(onnx.load(to_onnx(weights, tmp_path, opset=opset, dynamic=True, fp16=fp16).onnx)) == opset


@pytest.mark.parametrize("wrong", [{"opset": 9}, {"opset": 99}, {"batch_size": 0}, {"imgsz": 0}, {"source": "none"}])
def test_wrong_setting_writes_nothing(weights, tmp_path, wrong):
    with pytest.raises(InputError):
        to_onnx(weights, tmp_path / "out", **wrong)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("settings", [{"classes": 1}, {"levels": 4}, {"classes": 300}])
def test_other_heads_export(tmp_path, settings):
    weights = save_checkpoint(tmp_path / "x.pt", to_upstream(make_random_model(**settings), None))
    assert_matches_pytorch(to_onnx(weights, tmp_path, batch_size=2).onnx, weights, (2, 128, 128))


def test_dynamic_fp16_has_fp16_weights_and_fp32_inputs_and_outputs(weights, tmp_path):
    path = to_onnx(weights, tmp_path, dynamic=True, fp16=True).onnx
    checkpoint = load_checkpoint(weights)
    for batch in (1, 3):
        tensor = to_tensor([make_synthetic_image(5 + index, (96, 128)) for index in range(batch)], (96, 128))
        drift = measure_drift(
            run_onnx(path, tensor),
            checkpoint.predict(tensor),
            get_row_strides(checkpoint.head, (96, 128)),
            checkpoint.head.output_spec,
        )
        assert not find_tolerance_violations(drift, LIMITS["fp16"])
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.input, *graph.output)}
    assert {types[node.output[0]] for node in graph.node if node.op_type == "Conv"} == {onnx.TensorProto.FLOAT16}
    assert onnx.TensorProto.FLOAT16 not in {
        kind for name, kind in types.items() if not name.startswith("model.") and name != "images.fp16"
    }


def test_layer_that_would_overflow_stays_in_fp32_and_is_named(model, tmp_path):
    loud = copy.deepcopy(model)
    first, second = loud.network.model[0], loud.network.model[1]
    with torch.no_grad():
        first.bn.weight *= 60_000
        first.bn.bias *= 60_000
        second.bn.running_mean *= 200
        second.bn.running_var *= 40_000
        second.conv.weight /= 300
    weights = save_checkpoint(tmp_path / "loud.pt", to_upstream(loud))
    assert first(torch.from_numpy(to_tensor([make_synthetic_image(0, (128, 128))], (128, 128)))).max() > 65_504
    manifest = to_onnx(weights, tmp_path, fp16=True).manifest
    assert manifest.fp32_layers == ("model.0.conv", "model.0.act", "model.1.conv")


def test_users_images_are_checked_too(weights, images, tmp_path):
    assert to_onnx(weights, tmp_path, source=images, batch_size=4).manifest.verification.user_images == 9


@pytest.mark.parametrize("fp16", [False, True])
def test_wrong_graph_is_never_published(weights, tmp_path, monkeypatch, fp16):
    to_onnx(weights, tmp_path)
    before, decode = read_directory(tmp_path), candidates.append_outputs

    def with_swapped_anchors(graph, logits, head, *rest):
        return decode(graph, logits, type(head)(head.strides, head.anchors[::-1], head.num_classes), *rest)

    monkeypatch.setattr(candidates, "append_outputs", with_swapped_anchors)
    with pytest.raises(CheckError, match=r"differs from PyTorch.*size error"):
        to_onnx(weights, tmp_path, fp16=fp16)
    assert read_directory(tmp_path) == before


def test_slightly_wrong_weight_is_caught(weights, tmp_path, monkeypatch):
    lower = candidates.lower_network

    def off_by_a_percent(network, graph, images):
        logits = lower(network, graph, images)
        graph.constants["model.3.conv.1"] = graph.constants["model.3.conv.1"] * np.float32(1.01)
        return logits

    monkeypatch.setattr(candidates, "lower_network", off_by_a_percent)
    with pytest.raises(CheckError, match="differs from PyTorch"):
        to_onnx(weights, tmp_path)


def test_class_names_stay_text(model, tmp_path):
    names = ["=1+1", 'café, "noir"', "../<b>'\\"]
    report = to_onnx(save_checkpoint(tmp_path / "x.pt", to_upstream(model, names)), tmp_path)
    file = open_onnx(report.onnx)
    assert list(file.names) == list(file.manifest.names) == names


def test_sizes_follow_a_backbone_that_is_coarser_than_the_head(model, tmp_path):
    tree = to_upstream(model)
    detect = tree.model[-1]
    detect.f, detect.m, detect.stride, detect.anchors = (
        detect.f[:2],
        detect.m[:2],
        detect.stride[:2],
        detect.anchors[:2],
    )
    weights = save_checkpoint(tmp_path / "p34.pt", tree)
    report = to_onnx(weights, tmp_path, imgsz=80, dynamic=True)
    assert (report.manifest.head.strides, report.manifest.imgsz) == ((8, 16), (96, 96))
    assert_matches_pytorch(report.onnx, weights, (1, 96, 96))
