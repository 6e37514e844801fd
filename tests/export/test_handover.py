"""The forms and files for other runtimes: uint8 input, raw heads, OpenVINO's format and the sample."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import yaml
from onnx import numpy_helper

from exporter.core.detections import Detections
from exporter.core.input_spec import LETTERBOX
from exporter.demo import WEIGHTS
from exporter.demo.shapes import draw_scene
from exporter.errors import InputError
from exporter.export import export
from exporter.graph.core import get_dims
from exporter.graph.session import Session
from exporter.parity.job import check_parity
from exporter.runtime import Detector
from tests.support.anchor_free_tasks import assert_same_predictions
from tests.support.checkpoints import make_random_classifier, save_checkpoint, to_upstream
from tests.support.checks import assert_same_detections, run_command, run_onnx

UINT8, RAW = {"input": "uint8"}, {"raw_heads": True}


@pytest.mark.parametrize(
    ("kind", "options", "interface"),
    [
        ("yolov5", {}, UINT8),
        ("yolov5", {"nms": True}, UINT8),
        ("yolov5", {"fp16": True, "dynamic": True}, UINT8 | RAW),
        ("yolov5-cls", {}, UINT8),
        ("Segment", {"batch_size": 2}, RAW),
        ("Pose26", {"end2end": True}, UINT8),
        ("OBB26", {"end2end": True}, RAW),
    ],
    ids=str,
)
def test_form_is_run_and_gated_like_the_default(
    weights, task_weights, sample_images, kind, options, interface, tmp_path
):
    if kind == "yolov5-cls":
        weights = save_checkpoint(tmp_path / "cls.pt", to_upstream(make_random_classifier()))
    elif kind != "yolov5":
        weights = task_weights(kind)
    default = Detector(export(weights, include=["onnx"], output=tmp_path / "default.onnx", **options).onnx)
    report = export(weights, output=tmp_path / "custom.onnx", **options, **interface)
    custom = Detector(report.onnx)
    assert report.engine is None and custom.backend == default.backend
    assert_same_predictions(custom(sample_images[5]), default(sample_images[5]))
    custom_stages, default_stages = (check_parity(weights, detector.model).stages for detector in (custom, default))
    assert [stage.status for stage in custom_stages[:2]] == ["passed"] * 2 and custom_stages[1:] == default_stages[1:]


def test_uint8_file_takes_opencvs_array(demo_onnx, tmp_path):
    image, path = cv2.resize(draw_scene(1)[0], (160, 160)), export(WEIGHTS, output_dir=tmp_path, **UINT8).onnx
    np.testing.assert_allclose(
        run_onnx(path, image[None]), run_onnx(demo_onnx, LETTERBOX.make_tensor([image], (160, 160))), atol=1e-4
    )
    model = onnx.load(path)
    (order,) = (tensor for tensor in model.graph.initializer if tensor.name == "input.rgb.1")
    order.CopyFrom(numpy_helper.from_array(np.arange(3), order.name))
    onnx.save(model, path)
    with pytest.raises(InputError, match="nodes that convert its uint8 input"):
        Detector(path)


def test_raw_heads_end_at_the_last_convolutions(tmp_path):
    process = run_command("yolo-export", "--weights", WEIGHTS, "--raw-heads", "--output-dir", tmp_path)
    graph = onnx.load(tmp_path / "demo.onnx").graph
    assert "It has no decode, and returns 3 tensors" in process.stdout
    assert list(map(get_dims, graph.output)) == [[1, 24, side, side] for side in (20, 10, 5)]
    assert [node.op_type for node in graph.node if node.output[0] in {output.name for output in graph.output}] == [
        "Conv"
    ] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (RAW | {"nms": True}, "--nms needs"),
        (UINT8 | {"include": ["engine"]}, "needs a float input"),
        ({"input": "int8"}, "one of"),
    ],
)
def test_conflicting_options_are_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(WEIGHTS, output_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{}, UINT8 | RAW, {"nms": True}], ids=str)
def test_sample_and_openvino_model_reproduce_the_file(options, tmp_path):
    import openvino

    cv2.imwrite("scene.png", draw_scene(3)[0])
    for _ in range(2):  # the second export replaces the first one's files
        report = export(WEIGHTS, include=["sample", "openvino"], source="scene.png", output_dir=tmp_path, **options)
    directory = tmp_path / "demo-sample"
    sample = json.loads((directory / "sample.json").read_text())
    tensor, *outputs = (
        np.fromfile(directory / entry["file"], entry["dtype"]).reshape(entry["shape"])
        for entry in (sample["input"], *sample["outputs"])
    )
    compiled = openvino.compile_model(
        tmp_path / "demo_openvino_model/demo.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    for actual in (Session(report.onnx.read_bytes())({"images": tensor}), compiled(tensor).to_tuple()):
        for actual_values, expected_values in zip(actual, outputs, strict=True):
            np.testing.assert_allclose(actual_values, expected_values, atol=2e-3)
    detections = Detector(report.onnx)(directory / "image.png")
    assert len(detections) and [entry["name"] for entry in sample["detections"]] == detections.class_names
    np.testing.assert_allclose([entry["xyxy"] for entry in sample["detections"]], detections.xyxy, atol=0.01)
    assert tuple((directory / "labels.txt").read_text().split()) == detections.names
    assert yaml.safe_load((tmp_path / "demo_openvino_model/demo.yaml").read_text())["names"] == dict(
        enumerate(detections.names)
    )


def test_int8_openvino_model_has_unsigned_activations_and_the_onnx_files_scores(tmp_path):
    import openvino

    source, tensor = WEIGHTS.with_name("demo-int8.onnx"), LETTERBOX.make_tensor([draw_scene(3)[0]], (160, 160))
    path = export(source, include=["openvino"], output_dir=tmp_path).bundles[0].directory / "demo_int8.xml"
    assert 'destination_type="u8"' in path.read_text()
    actual, expected = openvino.compile_model(path, "CPU")(tensor)[0][0, :, 4], run_onnx(source, tensor)[0, :, 4]
    assert expected.max() > 0.5 and np.abs(actual - expected).max() < 0.1


@pytest.mark.parametrize("family", ["yolov5", "anchor_free"])
def test_example_consumer_gives_the_detectors_results(demo_onnx, export_anchor_free, family):
    path = demo_onnx if family == "yolov5" else export_anchor_free().onnx
    cv2.imwrite("scene.png", cv2.resize(draw_scene(3)[0], (333, 200)))
    command = [sys.executable, Path(__file__).parents[2] / "examples/detect.py", path, "scene.png"]
    rows = np.array([line.split() for line in subprocess.check_output(command, text=True).splitlines()])
    expected, values = Detector(path)("scene.png"), rows[:, :5].astype(np.float32)
    assert_same_detections(
        Detections(values[:, :4], values[:, 4], np.array(list(map(expected.names.index, rows[:, 5])))), expected
    )


def test_yolov5_file_has_a_task_that_the_ultralytics_package_does_not_know(demo_onnx):
    assert {entry.key: entry.value for entry in onnx.load(demo_onnx).metadata_props}["task"] == "yolov5-detect"
