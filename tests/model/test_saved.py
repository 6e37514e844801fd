"""The native checkpoint format: round trips, migration from format 1, and qualified block kinds."""

import copy
import dataclasses
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from exporter.core.registry import FAMILIES
from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.evaluation.known_answer import make_probe_input
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.model.native_format import migrate_checkpoint, serialize_checkpoint
from exporter.model.network import Detect, Network
from exporter.training.state import read_last_checkpoint
from tests.support import point_family
from tests.support.checkpoints import make_random_classifier, make_random_segmenter, save_checkpoint, to_upstream
from tests.support.checks import assert_contains

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "checkpoint-1"


class Conv(nn.Module):
    """Has the name and the children of YOLOv5's Conv, but applies them in the opposite order."""

    def __init__(self, conv, act):
        super().__init__()
        self.conv, self.act = conv, act

    def forward(self, x):
        return self.conv(self.act(x))


class PreActivationHead(point_family.PointHead):
    family_name = "preactivation"


class PreActivationFamily(point_family.PointFamily):
    head_type = PreActivationHead

    def get_blocks(self):
        return {"models.common.Conv": Conv, "models.yolo.Detect": Detect}


@pytest.fixture
def other_family_checkpoint(monkeypatch):
    monkeypatch.setitem(FAMILIES.references, "preactivation", f"{__name__}:PreActivationFamily")
    torch.manual_seed(0)
    layers = [Conv(nn.Conv2d(3, 8, 16, 16), nn.SiLU()), Detect(nn.ModuleList([nn.Conv2d(8, 7, 1)]))]
    network = Network(layers, [-1, [0]]).half().float().eval()
    return Checkpoint(network, PreActivationHead((16,), 3, 64.0), point_family.NAMES, (64, 64), "ema")


def serialize_to_dict(checkpoint, training=None):
    return torch.load(io.BytesIO(serialize_checkpoint(checkpoint, training)), weights_only=True)


def collect_kinds(layers):
    return {layer["kind"] for layer in layers}.union(*(collect_kinds(layer["children"].values()) for layer in layers))


def assert_round_trip(expected, directory):
    (directory / "native.pt").write_bytes(serialize_checkpoint(expected))
    actual, images = load_checkpoint(directory / "native.pt"), make_probe_input((64, 128))
    for name in ("head", "names", "imgsz", "loss"):
        assert getattr(actual, name) == getattr(expected, name)
    assert list(map(type, actual.network.modules())) == list(map(type, expected.network.modules()))
    np.testing.assert_equal(actual.compute_outputs(images), expected.compute_outputs(images))


def test_detector_round_trip(weights, tmp_path):
    assert_round_trip(load_checkpoint(weights), tmp_path)


def test_segmenter_round_trip_keeps_prototypes(tmp_path):
    path = save_checkpoint(tmp_path / "x.pt", to_upstream(make_random_segmenter()))
    assert_round_trip(load_checkpoint(path), tmp_path)


def test_classifier_is_not_serialized_without_its_preprocessing(tmp_path):
    checkpoint = load_checkpoint(save_checkpoint(tmp_path / "x.pt", to_upstream(make_random_classifier())))
    with pytest.raises(ValueError, match="cannot store preprocessing="):
        serialize_checkpoint(checkpoint)


@pytest.mark.parametrize("name", ["ghost", "transformer", "v3.1_bottleneckcsp", "v5.0_focus_spp", "leaky_relu", "p6"])
def test_real_variant_round_trip(real, tmp_path, name):
    assert_round_trip(load_checkpoint(real / f"weights/variants/{name}.pt"), tmp_path)


def test_format_2_records_family_and_qualified_kinds(weights):
    content = serialize_to_dict(load_checkpoint(weights))
    assert (content["format_version"], content["family"]) == (2, "yolov5")
    assert collect_kinds(content["layers"]) == {
        *(f"yolov5.{name}" for name in ("Conv", "C3", "Bottleneck", "SPPF", "Concat", "Detect")),
        *(f"torch.{name}" for name in ("Conv2d", "BatchNorm2d", "SiLU", "MaxPool2d", "Upsample")),
        *("torch.Sequential", "torch.ModuleList"),
    }


def test_same_class_name_in_two_families_does_not_collide(other_family_checkpoint, model, weights, tmp_path):
    assert serialize_to_dict(other_family_checkpoint)["layers"][0]["kind"] == "preactivation.Conv"
    assert_round_trip(other_family_checkpoint, tmp_path)
    yolov5_checkpoint = load_checkpoint(weights)
    assert type(yolov5_checkpoint.network.model[0]) is type(model.network.model[0])
    assert_round_trip(yolov5_checkpoint, tmp_path)


def test_block_of_another_family_is_neither_written_nor_read(other_family_checkpoint, weights, tmp_path):
    checkpoint = load_checkpoint(weights)
    with pytest.raises(ValueError, match=rf"cannot serialize {__name__}\.Conv"):
        serialize_checkpoint(dataclasses.replace(checkpoint, network=other_family_checkpoint.network))
    content = serialize_to_dict(checkpoint)
    content["layers"][1]["kind"] = "preactivation.Conv"
    torch.save(content, tmp_path / "x.pt")
    with pytest.raises(InputError, match=r"model\.1 has kind='preactivation\.Conv'.* yolov5 family"):
        load_checkpoint(tmp_path / "x.pt")


def test_format_1_checkpoint_loads_with_training_state():
    checkpoint, run, trainer_state = read_last_checkpoint(FORMAT_1_DIRECTORY / "last.pt")
    assert (checkpoint.names, checkpoint.imgsz) == (("disc", "box", "triangle"), (64, 64))
    assert checkpoint.loss.obj == pytest.approx(0.01)
    rows = checkpoint.predict(make_probe_input((64, 64)))[0]
    np.testing.assert_allclose(rows, np.load(FORMAT_1_DIRECTORY / "rows.npy"), rtol=1e-4, atol=1e-4)
    assert (len(run.history), run.settings.epochs, run.settings.hyp.lr0, trainer_state["updates"]) == (1, 2, 0.01, 2)
    checkpoint.network.load_state_dict(trainer_state["network"])


@pytest.mark.parametrize("path", [FORMAT_1_DIRECTORY / "last.pt", WEIGHTS], ids=["interrupted run", "demo"])
def test_migration_equals_format_2_serialization(path):
    content = torch.load(path, weights_only=True)
    original_layers = copy.deepcopy(content["layers"])
    migrated = migrate_checkpoint(content)
    assert (content["format_version"], content["layers"]) == (1, original_layers)
    assert migrate_checkpoint(migrated) is migrated
    for key in content.keys() - {"format_version", "layers"}:
        assert migrated[key] is content[key]
    expected = serialize_to_dict(load_checkpoint(path), content["training"])
    assert migrated.keys() == expected.keys()
    for key in ("format_version", "family", "sources", "names", "imgsz", "loss"):
        assert_contains(expected[key], migrated[key])
    for expected_layer, layer in zip(expected["layers"], migrated["layers"], strict=True):
        assert_contains(expected_layer, layer)
    torch.testing.assert_close(migrated["weights"], expected["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("entries", "cause"), [({"format_version": 3}, "format_version is 3"), ({"family": "future"}, "family='future'")]
)
def test_unknown_format_or_family_is_rejected(weights, tmp_path, entries, cause):
    torch.save(serialize_to_dict(load_checkpoint(weights)) | entries, tmp_path / "x.pt")
    with pytest.raises(InputError, match=f"{cause}.*Upgrade yolo-export"):
        load_checkpoint(tmp_path / "x.pt")
