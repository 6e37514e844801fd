import dataclasses
import os
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from exporter.core.registry import FAMILIES
from exporter.errors import InputError
from exporter.evaluation.known_answer import make_probe_input
from exporter.export import export
from exporter.model.checkpoint import load_checkpoint
from tests.support.checkpoints import make_foreign_class, make_random_model, save_checkpoint, to_upstream
from tests.support.checks import run_onnx, run_python


class PickledCall:
    """Pickles as a call of `function` with `arguments`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def compute_logits(network):
    with torch.no_grad():
        return torch.cat([level.flatten() for level in network(torch.from_numpy(make_probe_input((64, 96))))])


def test_network_head_and_names_are_loaded(model, weights):
    checkpoint = load_checkpoint(weights)
    assert (checkpoint.head, checkpoint.names, checkpoint.imgsz) == (model.head, ("cat", "dog", "bird"), (128, 128))
    assert torch.equal(compute_logits(checkpoint.network), compute_logits(model.network))


def test_unrelated_models_package_is_not_imported(weights, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "__init__.py").write_text("raise SystemExit('imported')")
    code = f"from exporter.model.checkpoint import *; print(load_checkpoint({str(weights)!r}).names)"
    assert run_python(code, cwd=tmp_path).stdout == "('cat', 'dog', 'bird')\n"


def test_disallowed_callable_is_named_and_not_executed(model, tmp_path):
    path = save_checkpoint(
        tmp_path / "x.pt", to_upstream(model), extra=PickledCall(os.mkdir, str(tmp_path / "executed"))
    )
    with pytest.raises(InputError, match=r"x\.pt.*\.mkdir"):
        load_checkpoint(path)
    assert not (tmp_path / "executed").exists()


def test_dill_loads_only_allowed_types(model, tmp_path):
    load_type = make_foreign_class("dill._dill._load_type")
    assert load_checkpoint(
        save_checkpoint(tmp_path / "a.pt", to_upstream(model), extra=PickledCall(load_type, "set"))
    ).names
    with pytest.raises(InputError, match="FunctionType"):
        load_checkpoint(
            save_checkpoint(tmp_path / "b.pt", to_upstream(model), extra=PickledCall(load_type, "FunctionType"))
        )


def test_ema_weights_are_preferred_and_recorded_in_manifest(model, tmp_path):
    path = save_checkpoint(tmp_path / "x.pt", to_upstream(make_random_model(seed=1)), ema=to_upstream(model))
    assert torch.equal(compute_logits(load_checkpoint(path).network), compute_logits(model.network))
    assert export(path, include=["onnx"]).manifest.checkpoint.weights == "ema"


def test_anchors_and_level_order_are_exported_as_trained(model, tmp_path):
    anchors = (((100.0, 4.0),) * 3, ((8.0, 64.0),) * 3, ((2.0, 3.0),) * 3)
    tree = to_upstream(dataclasses.replace(model, head=dataclasses.replace(model.head, anchors=anchors)))
    tree.yaml = {"anchors": [[10, 13, 16, 30, 33, 23]] * 3}
    original = export(save_checkpoint(tmp_path / "original.pt", tree), include=["onnx"])
    detect = tree.model[-1]
    detect.f, detect.m = detect.f[::-1], nn.ModuleList(reversed(detect.m))
    detect.stride, detect.anchors = detect.stride.flip(0), detect.anchors.flip(0)
    reordered = export(save_checkpoint(tmp_path / "reordered.pt", tree), include=["onnx"])
    assert original.manifest.head.anchors == anchors
    assert (reordered.manifest.head.strides, reordered.manifest.head.anchors) == ((32, 16, 8), anchors[::-1])
    levels = np.split(run_onnx(original.onnx, make_probe_input((128, 128)))[0], [768, 960])
    np.testing.assert_allclose(
        run_onnx(reordered.onnx, make_probe_input((128, 128)))[0], np.vstack(levels[::-1]), atol=1e-4
    )


@pytest.mark.parametrize(
    ("stored", "names"),
    [({1: "b", 0: "a", 2: "c"}, ("a", "b", "c")), (None, ("0", "1", "2")), (["stale"] * 80, ("0", "1", "2"))],
)
def test_missing_or_stale_names_become_indices(model, tmp_path, stored, names):
    assert load_checkpoint(save_checkpoint(tmp_path / "x.pt", to_upstream(model, stored))).names == names


def test_missing_image_size_defaults_to_640(model, tmp_path):
    assert load_checkpoint(save_checkpoint(tmp_path / "x.pt", to_upstream(model), opt=None)).imgsz == (640, 640)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda tree: setattr(tree, "__class__", make_foreign_class("ultralytics.nn.tasks.DetectionModel")),
            "model.0 is a models.common.Conv, which cannot be a layer",
        ),
        (
            lambda tree: setattr(tree.model[2], "__class__", make_foreign_class("models.common.CBAM")),
            "models.common.CBAM",
        ),
        (lambda tree: tree.model[2].add_module("attention", nn.Identity()), "model.2 .* also has attention"),
        (lambda tree: tree.model[1].conv.weight.data.fill_(torch.nan), "model.1.conv.weight holds NaN"),
        (lambda tree: tree.model[-1].stride.mul_(2), "strides"),
        (lambda tree: (setattr(tree.model[-1], "nc", 1), setattr(tree, "names", ["face"])), "landmarks"),
    ],
)
def test_modified_model_is_rejected_with_cause(model, tmp_path, change, cause):
    tree = to_upstream(model)
    change(tree)
    with pytest.raises(InputError, match=rf"x\.pt: .*{cause}"):
        load_checkpoint(save_checkpoint(tmp_path / "x.pt", tree))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, data: path.write_bytes(data[: len(data) // 2]), "truncated"),
        (lambda path, data: path.write_bytes(data[:-90_000] + bytes(9_000) + data[-81_000:]), "damaged"),
        (lambda path, _: path.write_bytes(b""), "empty"),
        (lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda path, _: path.write_text("<html>"), "not a PyTorch checkpoint"),
        (lambda path, _: zipfile.ZipFile(path, "w").close(), "zip archive"),
        (lambda path, _: torch.save(nn.Linear(1, 1).state_dict(), path), "state_dict"),
        (lambda path, _: None, "No such file"),
    ],
)
def test_invalid_file_is_rejected_with_cause(weights, tmp_path, write, cause):
    write(tmp_path / "x.pt", weights.read_bytes())
    with pytest.raises(InputError, match=rf"x\.pt: .*{cause}"):
        load_checkpoint(tmp_path / "x.pt")


@pytest.mark.parametrize("content", [None, [1, 2], {"model": nn.Linear(1, 1)}])
def test_content_of_no_family_is_rejected_with_family_names(monkeypatch, tmp_path, content):
    monkeypatch.setattr(FAMILIES, "references", {"yolov5": FAMILIES.references["yolov5"]})
    monkeypatch.setitem(FAMILIES.references, "points", "tests.support.point_family:PointFamily")
    torch.save(content, tmp_path / "x.pt")
    with pytest.raises(InputError, match=r"x\.pt: it holds no model of a supported family \(yolov5, points\)"):
        load_checkpoint(tmp_path / "x.pt")
