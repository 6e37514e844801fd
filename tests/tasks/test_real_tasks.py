"""Real segmentation, pose, oriented-box and classification checkpoints, against the `ultralytics` package's outputs."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as coco_mask

from exporter.core.detections import Detections
from exporter.core.registry import TASKS
from exporter.evaluation.metrics import compute_accuracy
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.runtime import Detector
from tests.support.checks import pair_same_detections
from tests.support.real import export_real, load_golden_input, load_golden_predictions

pytestmark = pytest.mark.slow
END_TO_END_MODELS = ["26n_seg_road", "26_pose_random", "26_obb_random"]
BACKENDS = ["onnxruntime", "openvino"]


def run_golden_input(real, name, directory, **options):
    path = export_real(real, name, directory, imgsz=(128, 192), **options)
    assert name.startswith("11n_cls") or "whole graph" not in Detector(path).backend
    return Session(path.read_bytes())({"images": load_golden_input(real)}), np.load(
        real / f"golden/families/{name}.npz"
    )


def pair_boxes(detections, prediction):
    rows = np.array(prediction["boxes"]).reshape(-1, 6)
    return pair_same_detections(detections, Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)), 1, 0.002)


@pytest.mark.parametrize("name", ["yolov8n-seg", "v8n_pose_coco", "v8n_obb_dota", "11n_cls_dogcat", *END_TO_END_MODELS])
def test_raw_outputs_match(real, tmp_path, name):
    outputs, golden = run_golden_input(real, name, tmp_path)
    assert len(outputs) == 1 + ("output1" in golden)
    for index, output in enumerate(outputs):
        np.testing.assert_allclose(output, golden[f"output{index}"], 0, 2e-3)


@pytest.mark.parametrize("name", END_TO_END_MODELS)
def test_end2end_outputs_match(real, tmp_path, name):
    outputs, golden = run_golden_input(real, name, tmp_path, end2end=True)
    (actual,), (expected,) = outputs[0], golden["output0_end2end"]
    np.testing.assert_allclose(actual[:, 4], expected[:, 4], atol=1e-5)
    for row in expected[:100]:  # low scores tie, so the order may differ
        assert np.abs(actual - row).max(axis=1).min() < 2e-3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("yolov8n-seg", "predictions"),
        *(
            ("26n_seg_road", f"predictions{form}{limits}")
            for form in ("", "_end2end")
            for limits in ("", "_conf_0.001_max_10")
        ),
    ],
)
def test_masks_match(real, tmp_path, name, key, backend):
    thresholds = {"conf_thres": 0.001, "max_det": 10} if "conf" in key else {}
    path = export_real(real, name, tmp_path, imgsz=640, end2end="end2end" in key)
    detector, ious = Detector(path, backend=backend, **thresholds), []
    for image, prediction in load_golden_predictions(real, name, key):
        detections = detector(image)
        for mask, index in zip(detections.masks, pair_boxes(detections, prediction), strict=True):
            # The stored masks cover the 640x640 input, so ours is rendered there too.
            actual = replace(mask, letterbox=mask.letterbox.from_sizes((640, 640), (640, 640))).array()
            expected = coco_mask.decode({"size": [640, 640], "counts": prediction["masks"][index]}).astype(bool)
            ious.append((actual & expected).sum() / (actual | expected).sum())
    assert min(ious) > 0.99


@pytest.mark.parametrize("backend", BACKENDS)
def test_keypoints_match(real, tmp_path, backend):
    detector = Detector(export_real(real, "v8n_pose_coco", tmp_path, imgsz=640), backend=backend)
    for image, prediction in load_golden_predictions(real, "v8n_pose_coco"):
        detections = detector(image)
        expected = np.array(prediction["keypoints"]).reshape(-1, 17, 3)[pair_boxes(detections, prediction)]
        assert (np.abs(detections.keypoints - expected) <= (1, 1, 0.002)).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_rotated_boxes_match(real, tmp_path, backend):
    detector = Detector(export_real(real, "v8n_obb_dota", tmp_path, imgsz=640), backend=backend)
    for image, prediction in load_golden_predictions(real, "v8n_obb_dota"):
        detections, expected = detector(image), np.array(prediction["rotated"]).reshape(-1, 7)
        actual = np.column_stack([detections.xywhr, detections.confidence, detections.class_id])
        is_close = (np.abs(actual[:, None] - expected) <= (1, 1, 1, 1, 0.002, 0.002, 0)).all(axis=2)
        assert len(actual) == len(expected) and is_close.any(axis=0).all() and is_close.any(axis=1).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_probabilities_match(real, tmp_path, backend):
    detector = Detector(export_real(real, "11n_cls_dogcat", tmp_path), backend=backend)
    for image, prediction in load_golden_predictions(real, "11n_cls_dogcat"):
        detections = detector(image)
        np.testing.assert_allclose(
            detections.confidence, np.take(prediction["probabilities"], detections.class_id), 0, 0.002
        )


def test_keypoint_map_matches_faster_coco_eval(real, tmp_path):
    annotations = shutil.copy(real / "coco500/person119.json", tmp_path)
    for image in (real / "coco500/images/val").iterdir():
        (tmp_path / image.name).symlink_to(image)
    data = tmp_path / "data.yaml"
    data.write_text(json.dumps({"val": str(annotations), "names": ["person"]}))
    path = export_real(real, "v8n_pose_coco", tmp_path)
    detector, spec = Detector(path, conf_thres=0.001), open_onnx(path).manifest.outputs
    task, ground_truth = TASKS["pose"], COCO(str(annotations))
    image_ids = {image["file_name"]: image_id for image_id, image in ground_truth.imgs.items()}
    matches, results = [], []
    for sample in task.load_dataset(data, "val", detector.names, spec).samples:
        image = cv2.imread(str(sample.image))
        detections = detector(image)
        matches.append(task.match_labels(sample, image.shape[:2], detections))
        results += [
            {
                "image_id": image_ids[sample.image.name],
                "category_id": 1,
                "keypoints": points.ravel().tolist(),
                "score": score,
            }
            for points, score in zip(detections.keypoints, detections.confidence.tolist(), strict=True)
        ]
    evaluation = COCOeval_faster(ground_truth, ground_truth.loadRes(results), "keypoints")
    evaluation.run()
    actual = compute_accuracy(matches).map50_95
    assert actual > 0.01 and actual == pytest.approx(evaluation.stats[0], abs=1e-6)
