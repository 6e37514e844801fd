"""ONNX files and engines from other tools: correct boxes, or an InputError with the cause."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import InputError
from exporter.export import export
from exporter.export.onnx_source import load_or_infer_manifest
from exporter.graph.core import Graph, declare_tensor, to_float32, to_int64
from exporter.graph.onnx_file import open_onnx
from exporter.runtime import Detector
from tests.support.checkpoints import make_random_classifier, make_random_model, save_checkpoint, to_upstream
from tests.support.checks import assert_same_detections, run_command, run_onnx

SIDE = 128


def select_columns(graph, rows, *indices):
    return graph.add_node("Gather", rows, to_int64(*indices), axis=2)


def append_score_and_class(graph, rows, boxes, class_count):
    classes = select_columns(graph, rows, *range(5, 5 + class_count))
    score = graph.add_node("Mul", select_columns(graph, rows, 4), graph.add_node("ReduceMax", classes, axes=[2]))
    class_id = graph.add_node("Cast", graph.add_node("ArgMax", classes, axis=2), to=TensorProto.FLOAT)
    return graph.add_node("Concat", boxes, score, class_id, axis=2)


def convert_to_corners(graph, rows):
    offsets = graph.add_node("Mul", select_columns(graph, rows, 2, 3, 2, 3), to_float32(-0.5, -0.5, 0.5, 0.5))
    return graph.add_node("Add", select_columns(graph, rows, 0, 1, 0, 1), offsets)


def replace_boxes(graph, rows, boxes):
    return graph.add_node("Concat", boxes, select_columns(graph, rows, 4, 5, 6, 7), axis=2)


def scale_boxes(xy_scale, wh_scale):
    return lambda graph, rows: graph.add_node("Mul", rows, to_float32(*[xy_scale] * 2, *[wh_scale] * 2, 1, 1, 1, 1))


def make_six_columns(class_count):
    return lambda graph, rows: append_score_and_class(graph, rows, convert_to_corners(graph, rows), class_count)


def convert_to_top_left(graph, rows):
    corner = select_columns(graph, convert_to_corners(graph, rows), 0, 1)
    return graph.add_node("Concat", corner, select_columns(graph, rows, *range(2, 8)), axis=2)


def multiply_scores(graph, rows):
    return graph.add_node("Mul", select_columns(graph, rows, 5, 6, 7), select_columns(graph, rows, 4))


def quantize_output(graph, rows):
    parameters = np.array(2.5, np.float32), np.array(3, np.uint8)
    return graph.add_node("DequantizeLinear", graph.add_node("QuantizeLinear", rows, *parameters), *parameters)


def omit_decode(graph, _):
    levels = [graph.add_node("Reshape", f"decode.{level}.sigmoid", to_int64(1, -1, 8)) for level in range(3)]
    return graph.add_node("Concat", *levels, axis=1)


FAULTS = {
    **{f"six columns, {count} classes": (make_six_columns(count), "class index") for count in (1, 2, 3)},
    "centers with a class index": (
        lambda graph, rows: append_score_and_class(graph, rows, select_columns(graph, rows, 0, 1, 2, 3), 2),
        "class index",
    ),
    "corners": (lambda graph, rows: replace_boxes(graph, rows, convert_to_corners(graph, rows)), "corners"),
    "top left": (convert_to_top_left, "top left"),
    "y before x": (lambda graph, rows: select_columns(graph, rows, 1, 0, 3, 2, 4, 5, 6, 7), "y before x"),
    "normalized": (scale_boxes(1 / SIDE, 1 / SIDE), "normalized"),
    "normalized sizes": (scale_boxes(1, 1 / 640), "widths and heights"),
    "grid units": (scale_boxes(1 / 8, 1 / 8), "not one box per anchor"),
    "undecoded": (omit_decode, "not decoded"),
    "transposed": (lambda graph, rows: graph.add_node("Transpose", rows, perm=(0, 2, 1)), "transposed"),
    "logits": (lambda graph, rows: graph.add_node("Sub", rows, to_float32(0, 0, 0, 0, 3, 3, 3, 3)), "outside 0 to 1"),
    "premultiplied": (
        lambda graph, rows: graph.add_node(
            "Concat", select_columns(graph, rows, *range(5)), multiply_scores(graph, rows), axis=2
        ),
        "already multiplied",
    ),
    "quantized": (quantize_output, "pixels and scores on one 8-bit scale"),
}


def rewrite_output(source, path, transform, keep_metadata=False):
    original = onnx.load(source)
    graph = Graph.from_model(original)
    graph.outputs = [declare_tensor(transform(graph, "output0"), None)]
    path.write_bytes(graph.serialize_model())
    shape = run_onnx(path, np.zeros((1, 3, SIDE, SIDE), np.float32)).shape
    graph.outputs = [declare_tensor(graph.outputs[0].name, shape)]
    model = graph.to_model()
    if keep_metadata:
        model.metadata_props.extend(original.metadata_props)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("fault", FAULTS)
def test_another_layout_is_refused_with_its_cause(onnx_file, tmp_path, fault):
    transform, cause = FAULTS[fault]
    path = rewrite_output(onnx_file, tmp_path / "x.onnx", transform)
    with pytest.raises(InputError, match=f"x.onnx: .*{cause}"):
        Detector(path, device="cpu")
    with pytest.raises(InputError, match=f"x.onnx: .*{cause}"):
        load_or_infer_manifest(open_onnx(path), None)


def register_engine(pretend_engine, libraries, onnx_file, model_path):
    path = pretend_engine(onnx_file)
    path.with_suffix(".engine.json").unlink()
    ((plan, (_, profile)),) = libraries["tensorrt"].plans.items()
    libraries["tensorrt"].plans[plan] = model_path.read_bytes(), profile
    return path


@pytest.mark.parametrize("fault", ["six columns, 1 classes", "six columns, 3 classes", "normalized", "quantized"])
def test_engine_without_a_manifest_is_checked_too(pretend_engine, libraries, onnx_file, tmp_path, fault):
    transform, cause = FAULTS[fault]
    model_path = rewrite_output(onnx_file, tmp_path / "x.onnx", transform)
    with pytest.raises(InputError, match=f"model.engine: .*{cause}"):
        Detector(register_engine(pretend_engine, libraries, onnx_file, model_path))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_manifest_that_another_tool_left_in_the_file_is_not_trusted(onnx_file, tmp_path, backend):
    path = rewrite_output(onnx_file, tmp_path / "x.onnx", FAULTS["normalized"][0], keep_metadata=True)
    with pytest.raises(InputError, match="are normalized"):
        Detector(path, backend=backend)


def test_rows_without_objectness_are_refused(onnx_file, tmp_path):
    def merge_objectness(graph, rows):
        return graph.add_node("Concat", select_columns(graph, rows, 0, 1, 2, 3), multiply_scores(graph, rows), axis=2)

    with pytest.raises(InputError, match="objectness is merged"):
        Detector(rewrite_output(onnx_file, tmp_path / "x.onnx", merge_objectness))


def test_graph_that_takes_pixels_up_to_255_is_refused(onnx_file, tmp_path):
    graph = Graph.from_model(onnx.load(onnx_file))
    graph.inputs = [declare_tensor("pixels", [1, 3, SIDE, SIDE])]
    graph.add_node("Div", "pixels", to_float32(255))
    graph.rename_last_output("images")
    graph.nodes.insert(0, graph.nodes.pop())
    (tmp_path / "x.onnx").write_bytes(graph.serialize_model())
    with pytest.raises(InputError, match="divides its input by 255"):
        Detector(tmp_path / "x.onnx")


def test_classifier_that_ends_in_softmax_is_refused(tmp_path):
    source = export(save_checkpoint(tmp_path / "c.pt", to_upstream(make_random_classifier())), include=["onnx"]).onnx
    path = rewrite_output(source, tmp_path / "x.onnx", lambda graph, logits: graph.add_node("Softmax", logits), True)
    with pytest.raises(InputError, match="probabilities"):
        Detector(path)


def reorder_rows(graph, rows):
    """Coarsest level first, and the anchors of a cell adjacent."""
    levels = np.split(np.arange(1008), [768, 960])[::-1]
    return graph.add_node("Gather", rows, np.concatenate([level.reshape(3, -1).T.ravel() for level in levels]), axis=1)


def round_to_fp16(graph, rows):
    scaled = graph.add_node("Mul", rows, to_float32(1.0001, *[1] * 7))
    return graph.add_node("Cast", graph.add_node("Cast", scaled, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)


@pytest.mark.parametrize("transform", [reorder_rows, round_to_fp16])
def test_unrecognized_decode_with_the_standard_layout_runs(onnx_file, tmp_path, transform):
    detector = Detector(rewrite_output(onnx_file, tmp_path / "x.onnx", transform), max_det=3)
    image = make_synthetic_image(1, (SIDE, SIDE))
    assert "whole graph" in detector.backend
    assert_same_detections(detector(image), Detector(onnx_file, max_det=3)(image), pixels=0.5, score=0.01)


def test_one_class_model_whose_class_score_is_exactly_1_runs(tmp_path):
    def saturate_class_score(graph, rows):
        return graph.add_node("Max", rows, to_float32(*[-np.inf] * 5, 1))

    source = export(
        save_checkpoint(tmp_path / "one.pt", to_upstream(make_random_model(classes=1), ["a"])), include=["onnx"]
    ).onnx
    detector = Detector(rewrite_output(source, tmp_path / "x.onnx", saturate_class_score))
    assert len(detector(make_synthetic_image(1, (SIDE, SIDE)))) > 0


def test_standard_decode_starts_without_a_probe(onnx_file, tmp_path, monkeypatch):
    path = rewrite_output(onnx_file, tmp_path / "x.onnx", lambda _, rows: rows)
    monkeypatch.setattr("exporter.runtime.cpu.ort.Session", lambda *_, **__: pytest.fail("the network was run"))
    assert Detector(path, device="cpu").backend == "ONNX Runtime on the CPU"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_nodes_in_any_order_run(onnx_file, tmp_path, backend):
    model = onnx.load(onnx_file)
    nodes = random.Random(0).sample(list(onnx.load(onnx_file).graph.node), len(model.graph.node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, tmp_path / "x.onnx")
    detector, image = Detector(tmp_path / "x.onnx", backend=backend), make_synthetic_image(1, (SIDE, SIDE))
    assert "whole graph" not in detector.backend
    assert_same_detections(detector(image), Detector(onnx_file, backend=backend)(image))


def test_cycle_is_refused(onnx_file, tmp_path):
    model = onnx.load(onnx_file)
    model.graph.node[0].input[0] = "output0"
    onnx.save(model, tmp_path / "x.onnx")
    with pytest.raises(InputError, match="has a cycle"):
        open_onnx(tmp_path / "x.onnx")


@pytest.mark.parametrize(
    ("name", "cause"), [("undecoded_rows", "not decoded"), ("output_quantised", "pixels and scores on one 8-bit scale")]
)
def test_real_files_exit_2_with_the_cause(real, images, name, cause):
    done = run_command("yolo-run", real / f"odd/{name}.onnx", "--source", images, "--nosave")
    assert done.returncode == 2
    assert cause in done.stderr
