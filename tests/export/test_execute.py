"""What an export does with a GPU. The builder, the GPU and TensorRT's runtime are stand-ins: no engine runs."""

import hashlib

import numpy as np
import onnx
import pytest

from exporter.cli.export_summary import format_summary
from exporter.core.manifest import Engine
from exporter.demo import WEIGHTS
from exporter.engine.builders import Builder
from exporter.errors import CheckError, ExporterError, InputError
from exporter.export import EngineOptions, Nms, export
from exporter.runtime import Detector
from exporter.system.isolation import call_in_subprocess
from tests.support.checks import read_directory
from tests.support.child_functions import abort_process
from tests.support.machines import SIMULATED_GPU, VERSIONS


@pytest.fixture
def library(libraries, monkeypatch):
    def build(model, sha256, input_name, profile, builder, options, progress, nms):
        libraries["tensorrt"].serialized_engine = onnx.load_from_string(model)
        if not options.nms_plugin:
            libraries["tensorrt"].plans[b"ftrt"] = model, profile
        digest = hashlib.sha256(b"ftrt").hexdigest()
        return b"ftrt", Engine(digest, sha256, "tensorrt", builder.version, "", 86, False, False, profile, False)

    builder = Builder("tensorrt", VERSIONS["tensorrt"], SIMULATED_GPU)
    monkeypatch.setattr("exporter.export.job.choose_builder", lambda *_: builder)
    monkeypatch.setattr("exporter.export.engine_step.build_engine", build)
    return libraries["tensorrt"]


def text(report, from_onnx=False):
    return "\n".join(line for _, line in format_summary(report, from_onnx, {}))


def test_engine_is_run_at_each_shape_and_on_the_users_images(library, weights, images, tmp_path):
    options = EngineOptions(opt_shape=(2, 32, 64), max_shape=(3, 64, 64))
    source = [images / f"{index}.png" for index in range(3)]
    report = export(weights, dynamic=True, source=source, engine=options, output_dir=tmp_path)
    assert library.runs[:5] == [(1, 3, 32, 32), (3, 3, 64, 64), (2, 3, 32, 64), (2, 3, 32, 64), (1, 3, 32, 64)]
    engine = report.manifest.engine
    assert (engine.executed, engine.layers) == (True, {"FP32": ("stand-in",)})
    assert 0 < engine.drift.centre_cells < 1e-3
    assert "Run on the GPU against PyTorch" in text(report)
    assert "Layers: 1 FP32" in text(report)
    assert Detector(report.engine).imgsz == (32, 64)  # whose known answer is for a size that it takes


def test_engine_that_differs_in_one_row_is_not_written(library, onnx_file, tmp_path):
    def tamper(outputs):
        outputs[0][:, 500, 0] += 0.1
        return outputs

    library.tamper = tamper
    with pytest.raises(CheckError, match=r"engine differs .* worst centre error"):
        export(onnx_file, output_dir=tmp_path)
    assert read_directory(tmp_path) == {}


@pytest.mark.slow
@pytest.mark.parametrize("slots", [[0, 1, 0, 3, 4], [0, 2, 1, 3, 4]], ids=["repeated", "swapped"])
def test_wrong_middle_slots_are_found_and_the_onnx_file_is_written(library, weights, tmp_path, slots):
    library.tamper = lambda outputs: [outputs[0][slots]]
    with pytest.raises(CheckError, match=r"(?s)in slot [12] of 5x3x.*No engine was written"):
        export(weights, batch_size=5, output_dir=tmp_path)
    assert list(map(str, read_directory(tmp_path))) == ["tiny.onnx"]


def test_native_crash_in_the_first_run_costs_only_the_engine(library, weights, tmp_path, monkeypatch, request):
    monkeypatch.setattr("exporter.export.execute.call_in_subprocess", call_in_subprocess)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.setattr("exporter.export.execute.run_trials", abort_process)
    with pytest.raises(CheckError, match="first run on the Simulated GPU failed: crashed with SIGABRT: CUDA error 700"):
        export(weights, output_dir=tmp_path)
    assert list(map(str, read_directory(tmp_path))) == ["tiny.onnx"]


def test_engine_that_ends_in_nms_is_compared_by_its_detections(library, weights, tmp_path):
    report = export(weights, nms=Nms(0.1), output_dir=tmp_path)
    assert f"so {report.manifest.engine.detections_compared} confident detections" in text(report)
    assert "num_dets is -2" in text(report)
    library.tamper = lambda outputs: [outputs[0], outputs[1] + np.float32(500), *outputs[2:]]
    with pytest.raises(CheckError, match="confident detections are missing"):
        export(report.onnx)


def test_nms_engine_without_a_compared_detection_is_not_written(library, shapes, tmp_path):
    with pytest.raises(CheckError, match=r"(?s)no confident detection.*--source.*No engine was written"):
        export(WEIGHTS, nms=Nms(0.6), output_dir=tmp_path)
    assert list(map(str, read_directory(tmp_path))) == ["demo.onnx"]
    report = export(tmp_path / "demo.onnx", source=shapes.parent / "images/val")
    assert report.manifest.engine.detections_compared > 10


def test_plugin_goes_into_the_engine_and_not_into_the_onnx_file(library, weights, tmp_path):
    path = export(weights, nms=True, include=["onnx"], output_dir=tmp_path).onnx
    with pytest.raises(ExporterError, match="cannot load it"):  # the stand-in has no plugins
        export(path, engine=EngineOptions(nms_plugin=True))
    built, written = (
        {node.op_type for node in model.graph.node} for model in (library.serialized_engine, onnx.load(path))
    )
    assert ("greedy_nms" in built - written, "NonMaxSuppression" in written - built) == (True, True)


def test_more_detections_than_tensorrt_sorts_are_refused(library, weights, tmp_path):
    with pytest.raises(InputError, match="at most 3840"):
        export(weights, nms=Nms(max_det=4000), output_dir=tmp_path)
