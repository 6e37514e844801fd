"""A segmentation model through export, the runner and the gate."""

import json

import cv2
import numpy as np
import onnx
import pytest
import torch
from faster_coco_eval.core import mask as coco
from onnx import numpy_helper

from exporter.core.boxes import compute_iou
from exporter.core.detections import Detections
from exporter.data.dataset import load_dataset
from exporter.errors import CheckError, InputError
from exporter.evaluation.matching import match_greedily
from exporter.evaluation.metrics import compute_accuracy
from exporter.export import Int8, export
from exporter.export.execute import execute_engine
from exporter.graph.core import get_dims
from exporter.graph.onnx_file import open_onnx
from exporter.model.checkpoint import load_checkpoint
from exporter.parity.job import check_parity
from exporter.runtime import Detector, run
from exporter.runtime.cpu.optimize import optimize_graph
from exporter.runtime.gpu.engine_file import open_engine
from exporter.tasks.segment.metrics import match_masks
from tests.support.checkpoints import make_random_segmenter, save_checkpoint, to_upstream
from tests.support.checks import assert_same_detections, run_command
from tests.support.machines import SIMULATED_GPU

THRESHOLDS = {"conf_thres": 0.45, "max_det": 6}


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("seg") / "seg.pt", to_upstream(make_random_segmenter()))


@pytest.fixture(scope="module")
def onnx_path(segmenter):
    return export(segmenter, include=["onnx"]).onnx


def save_mutated_model(onnx_path, path, transform):
    """Save a copy of the model with `transform` applied to the weights of the last prototype convolution."""
    model = onnx.load(onnx_path)
    (tensor,) = (
        initializer for initializer in model.graph.initializer if initializer.name == "model.24.proto.cv3.conv.1"
    )
    tensor.CopyFrom(numpy_helper.from_array(transform(numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, path)
    return path


def assert_same_masks(actual, expected):
    assert_same_detections(actual, expected)
    actual_masks, expected_masks = (
        np.array([mask.array() for mask in detections.masks]) for detections in (actual, expected)
    )
    assert (actual_masks != expected_masks).sum() <= 1e-3 * expected_masks.sum()
    return expected_masks.sum()


def test_export_has_two_outputs_and_builds_in_fp16(segmenter, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    report = export(segmenter, fp16=True, dynamic=True, output_dir=tmp_path)
    outputs = onnx.load(report.onnx).graph.output
    assert {output.name: get_dims(output) for output in outputs} == {
        "output0": [None, None, 16],
        "output1": [None, 8, None, None],
    }
    assert (report.manifest.task, report.engine.exists()) == ("segment", True)
    assert 0 < report.manifest.verification.drift.raw_ratio < 0.06
    with pytest.raises(InputError, match="--nms is for detectors"):
        export(segmenter, nms=True, include=["onnx"], output_dir=tmp_path)
    with pytest.raises(InputError, match="--include deepstream is for detectors"):
        export(report.onnx, include=["deepstream"], output_dir=tmp_path)


@pytest.mark.parametrize(("backend", "export_first"), [("onnxruntime", True), ("openvino", True), ("auto", False)])
def test_backend_masks_match_pytorch(segmenter, onnx_path, sample_images, backend, export_first):
    detector = Detector(onnx_path if export_first else segmenter, backend=backend, **THRESHOLDS)
    reference = Detector(segmenter, backend="torch", **THRESHOLDS)
    assert sum(assert_same_masks(detector(image), reference(image)) for image in sample_images[:6]) > 1000


def test_prototype_window_equals_slice_of_full_prototypes(segmenter, onnx_path):
    branch = optimize_graph(open_onnx(onnx_path), (128, 128), "onnxruntime").mask_branch
    features = np.random.default_rng(0).standard_normal((16, 16, 16), np.float32)
    with torch.no_grad():
        prototypes = load_checkpoint(segmenter).network.model[-1].proto(torch.from_numpy(features[None]))[0].numpy()
    for rows, columns in [(slice(0, 32), slice(0, 32)), (slice(9, 10), slice(11, 20)), (slice(27, 32), slice(0, 3))]:
        np.testing.assert_allclose(branch(features, (rows, columns)), prototypes[:, rows, columns], atol=1e-4)


def test_nan_in_prototypes_raises(onnx_path, sample_images, tmp_path):
    with pytest.raises(CheckError, match="NaN"):
        Detector(save_mutated_model(onnx_path, tmp_path / "a.onnx", lambda weights: weights * np.float32("nan")))(
            sample_images[0]
        )


def test_masks_are_drawn_and_written_as_polygons_and_run_lengths(onnx_path, images, sample_images, tmp_path):
    flags = ["--conf-thres", 0.45, "--max-det", 6, "--json", "-", "--save-conf", "--output-dir", tmp_path]
    result = run_command("yolo-run", onnx_path, "--source", images / "5.png", *flags)
    detections, rows = (
        Detector(onnx_path, **THRESHOLDS)(sample_images[5]),
        (tmp_path / "labels/5.txt").read_text().splitlines(),
    )
    for entry, row, mask in zip(json.loads(result.stdout)["detections"], rows, detections.masks, strict=True):
        assert (coco.decode(entry["rle"]) != mask.array()).mean() < 1e-4
        if entry["polygons"]:
            points = np.array(row.split()[1:-1], float).reshape(-1, 2) * [500, 333]
            np.testing.assert_allclose(points.ravel(), entry["polygons"][0], atol=0.01)
    is_changed = (cv2.imread(str(tmp_path / "5.png")) != sample_images[5]).any(axis=2)
    assert is_changed[np.any([mask.array() for mask in detections.masks], axis=0)].mean() > 0.99 > is_changed.mean()


@pytest.fixture
def polygon_dataset(onnx_path, images, tmp_path):
    """A dataset whose labels are the model's own masks."""
    run(Detector(onnx_path, **THRESHOLDS), images, save_images=False, save_txt=True, output_dir=tmp_path)
    for path in (tmp_path / "labels").iterdir():
        path.write_text("".join(row for row in path.read_text().splitlines(True) if len(row.split()) > 5))
    (tmp_path / "data.yaml").write_text("val: images\nnames: [cat, dog, bird]")
    return tmp_path / "data.yaml"


def test_gate_fails_only_mask_checks_for_wrong_prototypes(segmenter, onnx_path, polygon_dataset, tmp_path):
    options = {"data": polygon_dataset, **THRESHOLDS}
    verdict = check_parity(segmenter, onnx_path, output_dir=tmp_path / "report", **options)
    assert verdict.passed
    assert "masks agree in 100.00%" in verdict["Detections"].summary
    assert verdict["mAP"].findings[-1].startswith("Mask mAP50-95")
    mutated_verdict = check_parity(
        segmenter, save_mutated_model(onnx_path, tmp_path / "a.onnx", lambda weights: weights[::-1]), **options
    )
    failed = [check.name for stage in mutated_verdict.stages for check in stage.checks if not check.passed]
    assert len(failed) == 3
    assert all("mask" in name for name in failed)
    assert "first layer that diverges is model.24.proto.cv3.conv" in mutated_verdict["Tensors"].findings[0]


def test_int8_masks_match_pytorch_on_both_runtimes(segmenter, shapes, sample_images, tmp_path):
    report = export(
        segmenter, int8=Int8(calib=shapes.parent / "images/train", max_lost=1), include=["onnx"], output_dir=tmp_path
    )
    expected = Detector(segmenter, backend="torch", conf_thres=0.3)(sample_images[5])
    for backend in ("onnxruntime", "openvino"):
        detections = Detector(report.onnx, backend=backend, conf_thres=0.3)(sample_images[5])
        pairs = zip(*match_greedily(compute_iou(expected.xyxy, detections.xyxy) - 0.4), strict=True)
        expected_masks, actual_masks = np.stack(
            [
                (expected.masks[expected_index].array(), detections.masks[actual_index].array())
                for expected_index, actual_index in pairs
            ],
            axis=1,
        )
        assert (expected_masks & actual_masks).sum() > 0.8 * (expected_masks | actual_masks).sum()


def test_mask_map_reads_cocos_polygons_and_run_lengths(onnx_path, images, sample_images, tmp_path):
    detections = Detector(onnx_path, **THRESHOLDS)(sample_images[5])
    indices = [index for index, mask in enumerate(detections.masks) if mask.array().any()]
    non_empty = Detections(
        detections.xyxy[indices],
        detections.confidence[indices],
        detections.class_id[indices],
        [detections.masks[index] for index in indices],
    )

    def measure_accuracy(get_segmentation):
        objects = [
            {
                "image_id": 1,
                "category_id": int(detections.class_id[index]),
                "bbox": [index, 0, 9, 9],
                "segmentation": get_segmentation(index),
            }
            for index in indices
        ]
        content = {
            "images": [{"id": 1, "file_name": "5.png", "width": 500, "height": 333}],
            "categories": [{"id": index, "name": name} for index, name in enumerate(["cat", "dog", "bird"])],
        }
        (tmp_path / "a.json").write_text(json.dumps(content | {"annotations": objects}))
        (sample,) = load_dataset(tmp_path / "a.json", "val", outlines=True).samples
        return compute_accuracy([match_masks(sample, (333, 500), non_empty)])

    assert measure_accuracy(lambda index: detections.masks[index].rle()).map50_95 == pytest.approx(1)
    assert (
        measure_accuracy(
            lambda index: [polygon.ravel().tolist() for polygon in detections.masks[index].polygons()]
        ).map50
        > 0.5
    )
    assert measure_accuracy(lambda index: [[0, 0, 3, 0, 3, 3]]).map50 == 0


def test_engine_masks_match_and_wrong_prototypes_raise(segmenter, onnx_path, pretend_engine, libraries, sample_images):
    """TensorRT is a mock, so this tests only the control flow."""
    engine, reference = pretend_engine(onnx_path), load_checkpoint(segmenter).compute_outputs
    assert assert_same_masks(
        Detector(engine, **THRESHOLDS)(sample_images[0]),
        Detector(segmenter, device="cpu", **THRESHOLDS)(sample_images[0]),
    )
    assert execute_engine(open_engine(engine), SIMULATED_GPU, reference, []).executed
    libraries["tensorrt"].tamper = lambda outputs: [outputs[0], outputs[1] / 2]
    with pytest.raises(CheckError, match="mask, keypoint or angle error"):
        execute_engine(open_engine(engine), SIMULATED_GPU, reference, [])
