"""The known answer of an ONNX file that an engine is built from."""

import onnx
import pytest
from onnx import numpy_helper

from exporter.demo import WEIGHTS
from exporter.errors import CheckError
from exporter.evaluation.known_answer import make_probe_input
from exporter.evaluation.sanity_checks import find_output_mismatch
from exporter.export import export
from exporter.export.onnx_source import load_or_infer_manifest
from exporter.graph.onnx_file import open_onnx
from tests.support.checks import run_onnx


def lower_class_bias(source, target, class_id, levels):
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.name in [f"model.24.m.{level}.2" for level in levels]:
            biases = numpy_helper.to_array(tensor).reshape(3, -1).copy()
            biases[:, 5 + class_id] -= 6
            tensor.CopyFrom(numpy_helper.from_array(biases.ravel(), tensor.name))
    onnx.save(model, target)
    return target


@pytest.fixture(scope="module", params=[False, True], ids=["fp32", "fp16"])
def report(request, tmp_path_factory):
    return export(WEIGHTS, fp16=request.param, include=["onnx"], output_dir=tmp_path_factory.mktemp("export"))


@pytest.mark.parametrize("class_id", range(3))
@pytest.mark.parametrize("levels", [[0, 1, 2], [2]], ids=["every level", "one level"])
def test_lowered_bias_of_any_class_is_refused(report, tmp_path, class_id, levels):
    assert load_or_infer_manifest(open_onnx(report.onnx), None).names == report.manifest.names
    path = lower_class_bias(report.onnx, tmp_path / "lowered.onnx", class_id, levels)
    with pytest.raises(CheckError, match="logit error"):
        load_or_infer_manifest(open_onnx(path), None)


def test_engine_startup_check_names_the_lowered_class(report, tmp_path):
    path = lower_class_bias(report.onnx, tmp_path / "lowered.onnx", 1, [0, 1, 2])
    (output,) = run_onnx(path, make_probe_input(report.manifest.imgsz))
    assert f"class {report.manifest.names[1]!r}" in find_output_mismatch(output, report.manifest)
