"""The load-time rewrites give the rows of the file as it is."""

from collections import Counter

import numpy as np
import onnx
import pytest

from exporter.core.letterbox import to_tensor
from exporter.core.synthetic_images import make_synthetic_image
from exporter.demo import get_exported_demo
from exporter.export import export
from exporter.families.yolov5.head_probe import probe_head
from exporter.graph.core import Graph, declare_tensor, to_float32, to_int64
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.runtime.cpu.lowered import lower_checkpoint
from exporter.runtime.cpu.optimize import optimize_graph
from tests.support.checkpoints import make_random_model, save_checkpoint, to_upstream
from tests.support.checks import run_onnx

SIZE = (288, 352)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wide")
    return open_onnx(
        export(
            save_checkpoint(directory / "x.pt", to_upstream(make_random_model(width=0.25))),
            imgsz=SIZE,
            include=["onnx"],
        ).onnx
    )


@pytest.fixture(scope="module", params=["onnxruntime", "openvino", "cuda"])
def optimized(file, request):
    graph = optimize_graph(file, SIZE, request.param)
    return graph, Session(graph.model, weights=graph.weights)


def compute_rows(graph, session, image, conf_thres):
    return graph.read_outputs(session(graph.make_feeds([image], conf_thres)), conf_thres, 1)[0].rows


@pytest.mark.parametrize("source", [(288, 352), (100, 352), (288, 61), (3, 900), (245, 352)])
def test_every_row_is_the_same_at_threshold_zero(file, optimized, source):
    image = make_synthetic_image(7, source)
    expected = run_onnx(file.path, to_tensor([image], SIZE))[0]
    np.testing.assert_allclose(compute_rows(*optimized, image, 0), expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("conf_thres", [0.001, 0.25, 0.6, 1])
def test_sparse_head_returns_exactly_the_rows_that_can_pass(file, optimized, conf_thres):
    image = make_synthetic_image(7, (200, 352))
    dense_rows = run_onnx(file.path, to_tensor([image], SIZE))[0]
    expected, sparse_rows = dense_rows[dense_rows[:, 4] > conf_thres], compute_rows(*optimized, image, conf_thres)
    assert len(expected) or conf_thres == 1
    np.testing.assert_allclose(sparse_rows[sparse_rows[:, 4] > conf_thres], expected, rtol=2e-4, atol=2e-4)
    assert (sparse_rows[:, 4] > 0.998 * conf_thres).all()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("onnxruntime", "remove_decode split_concat single_image skip_padding winograd sparse_head"),
        ("openvino", "remove_decode split_concat single_image skip_padding sparse_head"),
        ("cuda", "remove_decode sparse_head"),
    ],
)
def test_each_target_gets_its_passes(file, target, expected):
    assert optimize_graph(file, SIZE, target).applied_passes == tuple(expected.split())


def test_int8_passes_apply_only_to_openvino():
    file = open_onnx(get_exported_demo("int8"))
    passes = [set(optimize_graph(file, file.size, target).applied_passes) for target in ("openvino", "onnxruntime")]
    assert passes[0] - passes[1] == {"unsigned_activations", "hoist_quantization"}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "checkpoint"])
def test_recorded_head_is_not_probed(weights, precision, tmp_path, monkeypatch):
    path = weights
    if precision != "checkpoint":
        path = export(weights, fp16=precision == "fp16", include=["onnx"], output_dir=tmp_path).onnx
    monkeypatch.setattr("exporter.families.yolov5.head_probe.probe_head", lambda *_: pytest.fail("probed"))
    file = lower_checkpoint(path, None) if path == weights else open_onnx(path)
    assert "sparse_head" in optimize_graph(file, file.size, "onnxruntime").applied_passes


def test_edited_decode_runs_as_the_graph_says_not_as_the_manifest_does(file, tmp_path):
    model = onnx.load(file.path)
    anchors = next(tensor for tensor in model.graph.initializer if tensor.name == "decode.0.wh.1")
    anchors.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(anchors), anchors.name))
    onnx.save(model, path := tmp_path / "edited.onnx")
    graph, image = optimize_graph(open_onnx(path), SIZE, "onnxruntime"), make_synthetic_image(7, SIZE)
    np.testing.assert_allclose(graph.head.anchors[0], 2 * np.array(file.manifest.head.anchors[0]))
    rows = compute_rows(graph, Session(graph.model, weights=graph.weights), image, 0)
    np.testing.assert_allclose(rows, run_onnx(path, to_tensor([image], SIZE))[0], rtol=2e-4, atol=2e-4)


def test_passes_change_the_nodes_and_the_input(file):
    graph = optimize_graph(file, SIZE, "onnxruntime")
    nodes = onnx.load_from_string(graph.model).graph.node
    operators = Counter(node.op_type for node in nodes)
    assert graph.head == file.manifest.head
    assert operators["NonZero"] == 3
    assert operators["Concat"] == 7  # every Concat of the network is gone; these pad the Winograd convolutions
    assert graph.make_feeds([make_synthetic_image(0, (100, 352))], 0.25)["images"].shape[2] < 200


def test_unrecognized_decode_runs_unchanged(file, tmp_path):
    graph = Graph.from_model(file.model)
    graph.rename_last_output("usual")
    graph.add_node("Mul", "usual", to_float32(1 / 352, 1 / 288, 1 / 352, 1 / 288, 1, 1, 1, 1))
    graph.rename_last_output("output0")
    (tmp_path / "other.onnx").write_bytes(graph.serialize_model())
    other = optimize_graph(open_onnx(tmp_path / "other.onnx"), SIZE, "onnxruntime")
    image = make_synthetic_image(7, SIZE)
    assert other.head is None
    expected = run_onnx(tmp_path / "other.onnx", to_tensor([image], SIZE))[0]
    np.testing.assert_allclose(
        compute_rows(other, Session(other.model, weights=other.weights), image, 0.25), expected, atol=1e-4
    )


@pytest.mark.parametrize("constant", [False, True])
def test_large_batch_is_decoded_only_if_the_graph_holds_it_as_a_constant(file, monkeypatch, constant):
    graph, batches = Graph.from_model(file.model), []
    graph.inputs[0] = declare_tensor("images", [8, 3, *SIZE])
    if constant:
        graph.rename_last_output("usual")
        graph.add_node("Reshape", "usual", to_int64(8, -1, file.manifest.head.row_length))
        graph.rename_last_output("output0")

    class RecordingSession(Session):
        def __call__(self, feeds):
            batches.append(len(next(iter(feeds.values()))))
            return super().__call__(feeds)

    monkeypatch.setattr("exporter.graph.decode_isolation.Session", RecordingSession)
    assert probe_head(graph, (8, *SIZE)).head == file.manifest.head
    assert batches == [2, 8][: 1 + constant]
