"""Each anchor-free task through export, every backend, and the files that a run writes."""

import json

import cv2
import numpy as np
import onnx
import pytest

from exporter.core.rotated_boxes import to_polygons
from exporter.errors import CheckError, InputError
from exporter.export import Int8, export
from exporter.export.execute import execute_engine
from exporter.graph.core import Graph
from exporter.model.checkpoint import load_checkpoint
from exporter.runtime import Detector, run
from exporter.runtime.gpu.engine_file import open_engine
from tests.families.anchor_free.test_runtime import add_header, save_as_foreign
from tests.support.anchor_free_tasks import BOX_HEADS, HEADS, assert_same_predictions
from tests.support.machines import SIMULATED_GPU

END_TO_END = [(head, {"end2end": True}) for head in HEADS if head.endswith("26")]


def get_thresholds(head):
    return {} if head == "Classify" else {"max_det": 8}


@pytest.mark.parametrize("head", HEADS)
def test_every_backend_gives_pytorchs_predictions(task_weights, export_task, sample_images, head):
    reference = Detector(task_weights(head), backend="torch")
    for detector in (
        Detector(export_task(head).onnx, backend="openvino"),
        Detector(export_task(head).onnx),
        Detector(export_task(head, dynamic=True).onnx),
    ):
        assert head == "Classify" or "whole graph" not in detector.backend
        for image in sample_images[1:3]:
            assert_same_predictions(detector(image), reference(image))


@pytest.mark.parametrize(("head", "options"), [*((head, {}) for head in HEADS), *END_TO_END], ids=str)
def test_file_with_only_the_packages_metadata_gives_the_same_predictions(
    export_task, sample_images, head, options, tmp_path
):
    source = export_task(head, **options).onnx
    foreign = Detector(save_as_foreign(tmp_path / "x.onnx", source))
    assert foreign.task == head.removesuffix("26").lower()
    assert_same_predictions(foreign(sample_images[5]), Detector(source)(sample_images[5]))


@pytest.mark.parametrize(
    ("head", "options"), [("Segment", {}), ("Pose", {}), ("OBB", {}), ("Classify", {}), END_TO_END[0]], ids=str
)
def test_simulated_engine_gives_the_cpus_predictions(export_task, pretend_engine, sample_images, head, options):
    """TensorRT is a mock, and the kernels run from their PTX on the CPU."""
    source, thresholds = export_task(head, **options).onnx, get_thresholds(head)
    path, expected = pretend_engine(source), Detector(source, device="cpu", **thresholds)(sample_images[0])
    assert_same_predictions(Detector(path, **thresholds)(sample_images[0]), expected)
    add_header(path, task=head.removesuffix("26").lower(), kpt_shape=[17, 3])
    assert_same_predictions(Detector(path, **thresholds)(sample_images[0]), expected)


def test_simulated_engine_with_wrong_keypoints_fails_its_first_execution(
    task_weights, export_task, pretend_engine, libraries
):
    file, reference = open_engine(pretend_engine(export_task("Pose").onnx)), load_checkpoint(task_weights("Pose"))
    assert execute_engine(file, SIMULATED_GPU, reference.compute_outputs, []).executed
    libraries["tensorrt"].tamper = lambda outputs: [outputs[0] + np.float32(8) * (np.arange(58) == 7)[:, None]]
    with pytest.raises(CheckError, match="differs from its model"):
        execute_engine(file, SIMULATED_GPU, reference.compute_outputs, [])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(("head", "options"), [*((head, {}) for head in HEADS[::2]), *END_TO_END], ids=str)
def test_tensorrt_rtx_builds_the_engine(task_weights, shapes, head, options, precision, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    int8 = Int8(calib=shapes.parent / "images/train", max_lost=1) if precision == "int8" else None
    report = export(task_weights(head), fp16=not int8, int8=int8, dynamic=not int8, output_dir=tmp_path, **options)
    assert (report.manifest.precision, report.engine.exists()) == (precision, True)
    graph = Graph.from_model(onnx.load(report.onnx))
    quantized = [node.input[0] for node in graph.nodes if node.op_type == "QuantizeLinear"]
    assert bool(quantized) == bool(int8)
    assert not [
        name for name in quantized if name.startswith("decode") or name in report.manifest.outputs.logit_tensors
    ]


@pytest.mark.parametrize("head", ["Pose", "Pose26", "OBB"])
def test_records_labels_and_drawing(export_task, images, sample_images, head, tmp_path):
    detector = Detector(export_task(head).onnx, max_det=4)
    run(detector, images / "5.png", save_txt=True, json=tmp_path / "a.json", output_dir=tmp_path / "out")
    detections, rows = detector(sample_images[5]), np.loadtxt(tmp_path / "out/labels/5.txt")
    record = json.loads((tmp_path / "a.json").read_text())
    key = "xywhr" if head == "OBB" else "keypoints"
    np.testing.assert_allclose([entry[key] for entry in record["detections"]], getattr(detections, key), atol=1e-3)
    points = to_polygons(detections.xywhr) if head == "OBB" else detections.keypoints
    scale = np.array([500, 333, 1][: points.shape[2]])
    np.testing.assert_allclose(rows[:, 1 if head == "OBB" else 5 :].reshape(points.shape) * scale, points, atol=0.01)
    is_drawn = ((points > [0, 0, 0.5][: len(scale)]) & (points < scale - [1, 1, 0][: len(scale)])).all(axis=2)
    x, y = points[is_drawn][:, :2].round().astype(int).T
    assert len(x) and (cv2.imread(str(tmp_path / "out/5.png")) != sample_images[5]).any(axis=2)[y, x].all()


@pytest.mark.parametrize("head", BOX_HEADS[::2])
def test_image_without_objects_gives_empty_predictions(export_task, images, head, tmp_path):
    summary = run(Detector(export_task(head).onnx, conf_thres=1), images / "0.png", save_txt=True, output_dir=tmp_path)
    assert not summary.failures and not (tmp_path / "labels/0.txt").read_text()


def test_deepstream_is_refused_with_the_reason(export_task, tmp_path):
    with pytest.raises(InputError, match=r"is pose: DeepStream's YOLO parser reads only boxes.*--include triton"):
        export(export_task("Pose").onnx, include=["deepstream"], output_dir=tmp_path)
