import json

import numpy as np
import onnx
import pytest

from exporter.core.letterbox import to_tensor
from exporter.core.nms import Thresholds
from exporter.errors import CheckError, InputError
from exporter.graph.core import Graph, declare_tensor, to_float32, to_int64
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.graph.sparse_branch import extract_branch
from exporter.runtime import Detector
from exporter.runtime.cpu.optimize import optimize_graph
from tests.support.anchor_free import GENERATIONS
from tests.support.checks import assert_same_detections, run_onnx

SIZE = (128, 128)


def save_as_foreign(path, source, change=None, keep_metadata=True):
    """Save `source` without its manifest, after `change` has edited its graph."""
    model = onnx.load(source)
    graph = Graph.from_model(model)
    if change:
        change(graph)
    foreign = graph.to_model()
    metadata = {entry.key: entry.value for entry in model.metadata_props if not entry.key.startswith("yolo_export")}
    onnx.helper.set_model_props(foreign, metadata if keep_metadata else {})
    onnx.save(foreign, path)
    return path


def append_to_output(op, *operands, shape=None, **attributes):
    def change(graph):
        graph.rename_last_output("usual")
        graph.add_node(op, "usual", *operands, **attributes)
        graph.rename_last_output("output0")
        if shape:
            graph.outputs = [declare_tensor("output0", shape)]

    return change


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_optimized_graph_gives_pytorchs_detections(
    anchor_free_weights, export_anchor_free, sample_images, generation, backend
):
    detector = Detector(export_anchor_free(generation).onnx, backend=backend, device="cpu")
    reference = Detector(anchor_free_weights(generation), backend="torch", device="cpu")
    assert detector.thresholds == reference.thresholds == Thresholds(0.25, 0.7, 300)
    expected = reference.detect_batch(sample_images[:4])
    assert sum(map(len, expected)) > 4
    for actual, image_detections in zip(detector.detect_batch(sample_images[:4]), expected, strict=True):
        assert_same_detections(actual, image_detections)


@pytest.mark.parametrize("conf_thres", [0, 0.05, 0.3, 1])
@pytest.mark.parametrize("options", [{}, {"batch_size": 2}], ids=["single", "batch"])
def test_sparse_head_returns_every_row_above_the_threshold(export_anchor_free, sample_images, conf_thres, options):
    file = open_onnx(export_anchor_free("v10", **options).onnx)
    graph = optimize_graph(file, SIZE, "onnxruntime")
    assert {"remove_decode", "split_halves"} <= set(graph.applied_passes)
    assert [branch is not None for branch in graph.sparse_head.branches] == [True] * 3 + [False] * 3
    images = sample_images[: file.batch]
    outputs = Session(graph.model, weights=graph.weights)(graph.make_feeds(images, conf_thres))
    for output, dense in zip(
        graph.read_outputs(outputs, conf_thres, len(images)), run_onnx(file.path, to_tensor(images, SIZE)), strict=True
    ):
        actual, expected = (rows[rows[:, 4:].max(axis=1) > conf_thres] for rows in (output.rows, dense.T))
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        assert len(output.rows) <= len(expected) + 2


@pytest.mark.parametrize("cells", [[0], [5, 6, 7, 47], [7, 8, 40], range(24), range(48)], ids=str)
def test_sparse_branch_equals_the_dense_one_at_borders_and_in_crowds(cells):
    random, graph = np.random.default_rng(0), Graph(17, [declare_tensor("images", [1, 3, 6, 8])])
    tensor = features = graph.add_node("Relu", "images")
    for inputs, outputs, kernel in ((3, 4, 3), (4, 4, 1), (4, 2, 5)):
        weights = random.normal(size=(outputs, inputs, kernel, kernel)).astype(np.float32)
        tensor = graph.add_node("Conv", tensor, weights, to_float32(*range(outputs)), pads=[kernel // 2] * 4)
        tensor = graph.add_node("Mul", tensor, graph.add_node("Sigmoid", tensor))
    graph.outputs = [declare_tensor(tensor, None)]
    values = random.random((1, 3, 6, 8), np.float32)
    expected = Session(graph.serialize_model())({"images": values})[0].reshape(2, -1).T[list(cells)]
    actual = extract_branch(graph, tensor, {features}).compute_cells(values[0], np.array(cells))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_nan_in_the_box_branch_is_reported(export_anchor_free, sample_images, tmp_path):
    def add_nan(graph):
        graph.constants["model.11.cv2.0.1.conv.1"] = graph.constants["model.11.cv2.0.1.conv.1"] * np.float32(np.nan)

    with pytest.raises(CheckError, match="NaN"):
        Detector(save_as_foreign(tmp_path / "x.onnx", export_anchor_free().onnx, add_nan))(sample_images[0])


@pytest.mark.parametrize("keep_metadata", [False, True])
def test_file_without_a_manifest_is_recognized(export_anchor_free, sample_images, keep_metadata, tmp_path):
    source = export_anchor_free().onnx
    detector = Detector(save_as_foreign(tmp_path / "x.onnx", source, keep_metadata=keep_metadata))
    assert (detector.backend, len(detector.names)) == ("ONNX Runtime on the CPU", 3)
    assert_same_detections(detector(sample_images[0]), Detector(source)(sample_images[0]))


def test_transposed_output_runs_whole(export_anchor_free, sample_images, tmp_path):
    source, change = export_anchor_free().onnx, append_to_output("Transpose", perm=(0, 2, 1), shape=[1, 336, 7])
    detector = Detector(save_as_foreign(tmp_path / "x.onnx", source, change))
    assert "whole graph" in detector.backend
    assert_same_detections(detector(sample_images[0]), Detector(source)(sample_images[0]))


def make_column_mixer(*box_rows):
    matrix = np.eye(7, dtype=np.float32)
    matrix[:4, :4] = box_rows

    def change(graph):
        graph.rename_last_output("usual")
        graph.add_node("MatMul", matrix, "usual")
        graph.rename_last_output("output0")

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (make_column_mixer([1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]), "boxes are corners"),
        (make_column_mixer(*np.eye(4) / 128), "normalized to the range 0 to 1"),
        (append_to_output("Sub", to_float32(0, 0, 0, 0, 3, 3, 3)[:, None]), "scores are outside 0 to 1"),
    ],
)
def test_other_layout_is_rejected_with_cause(export_anchor_free, change, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Detector(save_as_foreign(tmp_path / "x.onnx", export_anchor_free().onnx, change))


@pytest.mark.parametrize("form", ["manifest", "package", "unrecognized"])
def test_end2end_file_gives_its_own_rows_above_the_threshold(export_anchor_free, sample_images, form, tmp_path):
    path = export_anchor_free("26", end2end=True).onnx
    if form != "manifest":
        change = append_to_output("Slice", to_int64(1), to_int64(300), to_int64(1), shape=[1, 299, 6])
        path = save_as_foreign(tmp_path / "x.onnx", path, change if form == "unrecognized" else None)
    assert open_onnx(path).contract.output_spec.suppression == ("built_in" if form == "unrecognized" else "top_k")
    (rows,) = run_onnx(path, to_tensor(sample_images[1:2], SIZE))
    for classes in (None, [1]):
        expected = rows[(rows[:, 4] > 0.25) & np.isin(rows[:, 5], classes or range(3))]
        detections = Detector(path, classes=classes)(sample_images[1])
        assert detections.class_id.tolist() == expected[:, 5].tolist() != []
        np.testing.assert_allclose(detections.xyxy, expected[:, :4].clip(0, 128), atol=1e-3)


def add_header(path, **entries):
    path.with_suffix(".engine.json").unlink()
    header = json.dumps({"task": "detect", "stride": 32, "names": {"0": "a", "1": "b", "2": "c"}} | entries).encode()
    path.write_bytes(len(header).to_bytes(4, "little") + header + path.read_bytes())


@pytest.mark.parametrize("has_header", [False, True], ids=["manifest", "header"])
@pytest.mark.parametrize("options", [{}, {"end2end": True}], ids=str)
def test_simulated_engine_gives_the_cpus_detections(
    export_anchor_free, pretend_engine, sample_images, options, has_header
):
    source = export_anchor_free("26", **options).onnx
    path = pretend_engine(source)
    if has_header:
        add_header(path)
    detector = Detector(path, max_det=5)
    assert (detector.thresholds.iou_thres, detector.names[1]) == (0.7, "b" if has_header else "dog")
    expected = Detector(source, device="cpu", max_det=5)(sample_images[0])
    assert len(expected) == 5
    assert_same_detections(detector(sample_images[0]), expected)


def test_simulated_engine_with_nms_gives_the_cpus_detections(export_anchor_free, pretend_engine, sample_images):
    source = export_anchor_free(nms=True).onnx
    assert_same_detections(
        Detector(pretend_engine(source))(sample_images[0]), Detector(source, device="cpu")(sample_images[0])
    )


def test_simulated_end2end_engine_with_wrong_scores_is_refused(export_anchor_free, pretend_engine, libraries):
    path = pretend_engine(export_anchor_free("26", end2end=True).onnx)
    libraries["tensorrt"].tamper = lambda outputs: [outputs[0] * to_float32(1, 1, 1, 1, 0.01, 1)]
    with pytest.raises(CheckError, match="logit error of the best scores"):
        Detector(path)


@pytest.mark.gpu
@pytest.mark.parametrize("generation", GENERATIONS)
def test_checkpoint_on_the_gpu_gives_the_cpus_detections(gpu, anchor_free_weights, sample_images, generation):
    on_gpu = Detector(anchor_free_weights(generation), device="0", batch_size=4)
    on_cpu = Detector(anchor_free_weights(generation), device="cpu")
    assert "NMS" in on_gpu.time_stages(sample_images[:4])
    for actual, expected in zip(on_gpu.detect_batch(sample_images), on_cpu.detect_batch(sample_images), strict=True):
        assert_same_detections(actual, expected)
