"""Engines are built by the real TensorRT-RTX builder. None is run."""

import copy
import hashlib
import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from exporter.core.letterbox import to_tensor
from exporter.core.manifest import Manifest, Profile
from exporter.core.synthetic_images import make_synthetic_image
from exporter.engine import builders
from exporter.errors import CheckError, ExporterError, InputError
from exporter.export import EngineOptions, export
from exporter.graph.core import Graph
from exporter.graph.gemm_as_conv import replace_classifier_gemm
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.system.gpu import Gpu
from tests.support.checkpoints import save_checkpoint, to_upstream
from tests.support.checks import read_directory, run_python

pytest.importorskip("tensorrt_rtx")
NO_GPU = EngineOptions(device="cpu")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("source", ["tiny", "yolov5n"])
def test_engines_build(request, tmp_path, source, fp16, dynamic):
    real = source == "yolov5n"
    weights = (
        request.getfixturevalue("real") / "weights/official/yolov5n.pt" if real else request.getfixturevalue("weights")
    )
    report = export(weights, fp16=fp16, dynamic=dynamic, include=["engine"], output_dir=tmp_path, engine=NO_GPU)
    assert sorted(map(str, read_directory(tmp_path))) == [
        source + end for end in (".onnx", ".rtx.engine", ".rtx.engine.json")
    ]
    assert report.engine.read_bytes()[:4] == b"vtrt"  # a bare plan, with nothing in front
    engine = Manifest.from_json((tmp_path / f"{source}.rtx.engine.json").read_bytes(), "").engine
    assert (engine.sha256, engine.onnx_sha256, engine.executed) == (sha256(report.engine), sha256(report.onnx), False)
    shape = (1, *report.manifest.imgsz)
    assert engine.profile == (Profile((1, 32, 32), shape, (8, *shape[1:])) if dynamic else Profile(shape, shape, shape))
    if real:  # only an FP16 plan can be smaller than the weights in FP32
        assert (report.engine.stat().st_size < 4 * 1_867_405) == fp16


def test_onnx_file_builds_without_torch(onnx_file, tmp_path):
    code = f"""
import sys
sys.modules["torch"] = None
from exporter.export import export
print(export({str(onnx_file)!r}, output_dir={str(tmp_path)!r}).engine.exists())"""
    assert run_python(code).stdout == "True\n"


def test_file_with_no_manifest_builds_and_is_not_called_verified(onnx_file, model, tmp_path):
    (tmp_path / "bare.onnx").write_bytes(Graph.from_model(onnx.load(onnx_file)).serialize_model())
    manifest = export(tmp_path / "bare.onnx", engine=NO_GPU).manifest
    assert (manifest.head, manifest.verification, manifest.known_answer.computed_by) == (
        model.head,
        None,
        "onnxruntime",
    )


def test_file_changed_since_its_export_is_refused(onnx_file, tmp_path):
    model = onnx.load(onnx_file)
    first = model.graph.initializer[0]
    first.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(first) * 2, first.name))
    onnx.save(model, tmp_path / "changed.onnx")
    with pytest.raises(CheckError, match="probe output differs from the manifest"):
        export(tmp_path / "changed.onnx")


@pytest.mark.parametrize("overrides", [{"fp16": True}, {"dynamic": True}, {"batch_size": 4}, {"imgsz": 320}])
def test_options_that_conflict_with_the_onnx_file_are_refused(onnx_file, tmp_path, overrides):
    with pytest.raises(InputError, match=r"[Ee]xport"):
        export(onnx_file, output_dir=tmp_path, **overrides)


@pytest.mark.slow
def test_changed_weight_or_size_under_the_same_name_gives_a_new_engine(model, weights, tmp_path):
    path = shutil.copy(weights, tmp_path)
    seen = [export(path, engine=NO_GPU).manifest.engine]
    changed = copy.deepcopy(model)
    changed.network.model[3].conv.weight.data[0, 0, 0, 0] += 0.25
    save_checkpoint(path, to_upstream(changed))
    seen += [export(path, engine=NO_GPU).manifest.engine, export(path, imgsz=64, engine=NO_GPU).manifest.engine]
    assert len({item.sha256 for item in seen}) == len({item.onnx_sha256 for item in seen}) == 3
    assert "tiny.rtx.engine" in export(path, include=["onnx"]).removed[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tiny.onnx", "tiny.pt"]


def test_failed_build_publishes_the_onnx_file_alone(weights, tmp_path, monkeypatch):
    export(weights, output_dir=tmp_path, engine=NO_GPU)
    monkeypatch.setattr("exporter.export.job.INPUT", "no such input")
    with pytest.raises(ExporterError, match=r"(?s)could not build the engine.*tiny\.onnx.*Removed .*tiny\.rtx\.engine"):
        export(weights, dynamic=True, output_dir=tmp_path, engine=NO_GPU)
    assert open_onnx(tmp_path / "tiny.onnx").manifest.dynamic
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.onnx"]


def test_portable_plan_records_the_gpus_that_it_is_for(onnx_file, tmp_path):
    report = export(onnx_file, output_dir=tmp_path, engine=NO_GPU)
    assert json.loads(Path(f"{report.engine}.json").read_text())["engine"]["target_sms"] == [80, 86, 89, 120]
    assert report.manifest.engine.describe_target() == "SM 80, 86, 89, and 120 or later"


@pytest.mark.parametrize("dynamic", [False, True])
def test_dynamic_plan_is_built_for_stream_capture(weights, tmp_path, dynamic):
    """The worker runs with Polygraphy's last step replaced by one that prints the flag."""
    export(weights, dynamic=dynamic, include=["onnx"], output_dir=tmp_path).onnx.rename(tmp_path / "model.onnx")
    code = """
from exporter.engine import worker
from exporter.core.manifest import Profile

def print_flag(network, config, **options):
    print(config.get_flag(worker.trt.BuilderFlag.REQUIRE_USER_ALLOCATION))
    return b""

worker.loaders.engine_bytes_from_network = print_flag
profile = Profile(*[(1, 128, 128)] * 3)
worker.build_plan(worker.Request("images", profile, None, False, True, True, None, False, None))"""
    result = run_python(code, cwd=tmp_path, env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"})
    assert result.stdout.split()[-1] == str(dynamic)


@pytest.fixture
def export_on_turing(monkeypatch, tmp_path):
    """The real builder makes the plan. There is no Turing GPU to execute it."""
    builder = builders.Builder("tensorrt-rtx", "1.7", Gpu(0, "T4", 75), runs_portable_plan=False)
    monkeypatch.setattr("exporter.export.job.choose_builder", lambda *_: builder)
    monkeypatch.setattr("exporter.export.engine_step.execute_engine", lambda file, *_: file.record)
    return partial(export, output_dir=tmp_path)


def test_turing_card_gets_its_own_plan(export_on_turing, weights):
    record = export_on_turing(weights, engine=EngineOptions(workspace=1)).manifest.engine
    assert (record.describe_target(), record.hardware_compatible) == ("SM 75", False)


def test_fp32_classifier_builds_for_turing_which_has_no_fp32_gemm(export_on_turing, real, monkeypatch):
    report = export_on_turing(real / "weights/user/armposes_cls.pt", dynamic=True)
    original, tensor = (
        report.onnx.read_bytes(),
        to_tensor([make_synthetic_image(index, (64, 64)) for index in range(3)], (64, 64)),
    )
    actual, expected = (
        Session(model)({"images": tensor})[0] for model in (replace_classifier_gemm(original), original)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    monkeypatch.setattr("exporter.export.engine_step.replace_classifier_gemm", lambda model: model)
    with pytest.raises(ExporterError, match="FP32 GEMM is not supported"):
        export_on_turing(report.onnx)
