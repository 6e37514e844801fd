"""Shapes that exceed the limits are rejected before allocation."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from exporter.core.manifest import METADATA_KEY
from exporter.core.synthetic_images import make_synthetic_image
from exporter.engine.options import EngineOptions
from exporter.errors import InputError
from exporter.export import export
from exporter.families.yolov5.architectures import Architecture
from exporter.graph.core import Graph, declare_tensor, to_float32, to_int64
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.parity.job import check_parity
from exporter.runtime import Detector
from exporter.training.settings import Settings
from tests.support.checkpoints import Model, save_checkpoint, to_upstream
from tests.support.checks import run_command

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")


@pytest.fixture(autouse=True)
def _limit_address_space():
    """Allow 8 GB more than is mapped, so that a missing check fails the test and not the machine."""
    previous = resource.getrlimit(resource.RLIMIT_AS)
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 8 * 10**9
    resource.setrlimit(resource.RLIMIT_AS, (limit if previous[0] < 0 else min(limit, previous[0]), previous[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, previous)


@pytest.fixture(scope="module")
def dynamic_onnx(weights, tmp_path_factory):
    return export(weights, dynamic=True, include=["onnx"], output_dir=tmp_path_factory.mktemp("dynamic")).onnx


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"imgsz": 64000}, "imgsz 64000x64000 .* limit"),
        ({"batch_size": 640000}, "batch_size is 640000.* limit"),
        ({"imgsz": 4096, "batch_size": 64}, "batch_size 64 at imgsz 4096x4096 .* limit"),
        ({"imgsz": 0}, "imgsz must be an integer >= 1, got 0"),
    ],
)
def test_every_entry_point_rejects_oversized_shape(weights, dynamic_onnx, arguments, cause):
    for call in (
        lambda: export(weights, include=["onnx"], **arguments),
        lambda: export(dynamic_onnx, **arguments),
        lambda: Detector(weights, **arguments),
        lambda: Detector(dynamic_onnx, **arguments),
        lambda: Settings(**arguments),
    ):
        with pytest.raises(InputError, match=cause):
            call()


def test_gate_rejects_oversized_imgsz(weights, dynamic_onnx):
    with pytest.raises(InputError, match="imgsz 64000x64000"):
        check_parity(weights, dynamic_onnx, imgsz=64000)


def test_export_command_exits_2_for_oversized_imgsz(weights):
    result = run_command("yolo-export", "--weights", weights, "--imgsz", 64000)
    assert result.returncode == 2
    assert "the limit is 67,108,864" in result.stderr


@pytest.mark.parametrize("shape", [(640000, 640, 640), (1, 64000, 64000)])
@pytest.mark.parametrize("bound", ["min", "opt", "max"])
def test_oversized_profile_shape_is_rejected(bound, shape):
    with pytest.raises(InputError, match=f"--{bound}-shape: .* limit"):
        EngineOptions(**{f"{bound}_shape": shape})


def test_oversized_training_size_is_rejected_unless_overridden(model, tmp_path):
    path = save_checkpoint(tmp_path / "x.pt", to_upstream(model), imgsz=64000)
    for call in (
        lambda: export(path, include=["onnx"]),
        lambda: Detector(path),
        lambda: Detector(path, backend="torch"),
    ):
        with pytest.raises(InputError, match="imgsz 64000x64000"):
            call()
    assert export(path, imgsz=64, include=["onnx"]).manifest.imgsz == (64, 64)


@pytest.mark.parametrize("shape", [[1, 3, 64000, 64000], [640000, 3, 128, 128]])
def test_oversized_onnx_input_is_rejected(dynamic_onnx, tmp_path, shape):
    graph = Graph.from_model(onnx.load(dynamic_onnx))
    graph.inputs = [declare_tensor("images", shape)]
    (tmp_path / "x.onnx").write_bytes(graph.serialize_model())
    with pytest.raises(InputError, match=r"x\.onnx: .* limit"):
        open_onnx(tmp_path / "x.onnx")


def test_oversized_onnx_metadata_is_rejected(dynamic_onnx, tmp_path):
    manifest = dataclasses.replace(open_onnx(dynamic_onnx).manifest, imgsz=(64000, 64000))
    for metadata in ({METADATA_KEY: manifest.to_json()}, {"stride": "64000"}):
        model = onnx.load(dynamic_onnx)
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / "x.onnx")
        with pytest.raises(InputError, match=r"x\.onnx: imgsz 64000x64000"):
            Detector(tmp_path / "x.onnx")


def test_oversized_engine_manifest_is_rejected(pretend_engine, onnx_file):
    path = pretend_engine(onnx_file)
    manifest_path = path.with_suffix(".engine.json")
    manifest_path.write_text(manifest_path.read_text().replace('"imgsz":[128,128]', '"imgsz":[64000,64000]'))
    with pytest.raises(InputError, match="imgsz 64000x64000"):
        Detector(path)


def test_batch_exceeding_memory_is_rejected(weights, monkeypatch):
    monkeypatch.setattr("exporter.core.shape_limits.get_memory_limit", lambda: 10**9)
    with pytest.raises(InputError, match=r"256x3x640x640 need at least .* GB"):
        export(weights, imgsz=640, batch_size=256, include=["onnx"])


def test_onnx_runtime_allocation_failure_raises_input_error():
    graph = Graph(17, [declare_tensor("shape", [1], np.int64)], used_names={"shape"})
    graph.outputs = [declare_tensor(graph.add_node("Expand", to_float32(1), "shape"), None)]
    with pytest.raises(InputError, match="out of memory"):
        Session(graph.serialize_model())({"shape": to_int64(1 << 40)})


@pytest.mark.slow
def test_20000_classes_run_at_32_and_are_rejected_at_640(tmp_path):
    architecture = Architecture(0.33, 0.03125, 3)
    head = architecture.create_head(20_000)
    network = architecture.create_network(head).eval()
    for conv in network.model[-1].m:
        conv.bias.data.view(3, -1)[:, [4, -1]] = 8
    path = save_checkpoint(tmp_path / "x.pt", to_upstream(Model(network, head)), imgsz=32)
    onnx_path, bare_path = export(path, dynamic=True, include=["onnx"]).onnx, tmp_path / "bare.onnx"
    bare_path.write_bytes(Graph.from_model(onnx.load(onnx_path)).serialize_model())
    assert set(Detector(onnx_path)(make_synthetic_image(0, (32, 32))).class_id.tolist()) == {19_999}
    with pytest.raises(InputError, match="20,000 classes gives 504,126,000 output values"):
        export(path, imgsz=640, include=["onnx"])
    for model_path in (path, onnx_path, bare_path):
        with pytest.raises(InputError, match="504,126,000 output values"):
            Detector(model_path, imgsz=640)


def test_training_20000_classes_at_640_exits_2(weights, shapes, tmp_path):
    data, images = tmp_path / "data.yaml", shapes.parent / "images/val"
    data.write_text(f"train: {images}\nval: {images}\nnc: 20000\n")
    result = run_command("yolo-train", "--data", data, "--weights", weights, "--imgsz", 640)
    assert result.returncode == 2
    assert "20,000 classes gives 504,126,000 output values" in result.stderr
