"""Verification of the graphs that are rewritten for serving."""

import numpy as np
import pytest

from exporter.demo import WEIGHTS
from exporter.errors import CheckError
from exporter.export import Int8, export
from exporter.graph.core import replace_inputs, to_int64
from exporter.graph.outputs import OUTPUT
from exporter.serving.bundle_source import BundleSource


@pytest.fixture(scope="module")
def int8_onnx(shapes, tmp_path_factory):
    """Export both bundles in INT8, which shows that verification accepts a correct graph."""
    directory = tmp_path_factory.mktemp("int8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        settings = {"imgsz": 96, "batch_size": 3, "int8": Int8(calib=shapes.parent / "images/train")}
        return export(WEIGHTS, include=["triton", "deepstream"], output_dir=directory, **settings).onnx


def append_output_node(monkeypatch, op, operand):
    """Inject a node after the decoded rows of the served graph."""

    def make_faulty_network(source):
        graph = make_network(source)
        last_node = replace_inputs(graph.nodes[-1], graph.nodes[-1].input)
        last_node.output[0], graph.nodes[-1] = "original_rows", last_node
        graph.add_node(op, "original_rows", operand)
        graph.rename_last_output(OUTPUT)
        return graph

    make_network = BundleSource.make_network
    monkeypatch.setattr(BundleSource, "make_network", make_faulty_network)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["triton", "deepstream"])
@pytest.mark.parametrize(("column", "message"), [(2, "size error"), (4, "score error"), (6, "score error")])
def test_one_percent_size_or_score_error_is_detected_in_int8(int8_onnx, target, column, message, tmp_path, monkeypatch):
    append_output_node(monkeypatch, "Mul", np.where(np.arange(8) == column, 1.01, 1).astype(np.float32))
    with pytest.raises(CheckError, match=message):
        export(int8_onnx, include=[target], output_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_constant_batch_size_is_rejected_with_dynamic_hint(demo_onnx, tmp_path, monkeypatch):
    append_output_node(monkeypatch, "Reshape", to_int64(1, 0, 8))
    with pytest.raises(CheckError, match=r"cannot take 2 images\. .*export with --dynamic"):
        export(demo_onnx, include=["triton"], output_dir=tmp_path)
