"""yolo-val's figures against faster-coco-eval's, for every task and kind of model."""

import json
import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from exporter.data.dataset import load_dataset
from exporter.data.labels import to_pixels
from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.export import export
from exporter.runtime import Detector, run
from exporter.validation import Requirements, job, validate_models
from tests.support.checks import run_python
from tests.support.real import export_real


def write_coco_annotations(data):
    """Write the val split as COCO JSON, with ids that are not indices."""
    dataset, images, annotations = load_dataset(data, "val"), [], []
    for index, sample in enumerate(dataset.samples):
        height, width = cv2.imread(str(sample.image)).shape[:2]
        images.append({"id": 7 * index, "file_name": str(sample.image), "height": height, "width": width})
        for label, (x1, y1, x2, y2) in zip(
            sample.labels, to_pixels(sample.labels, (height, width)).tolist(), strict=True
        ):
            ids = {"id": len(annotations) + 1, "image_id": 7 * index, "category_id": 50 - int(label[0])}
            annotations.append({**ids, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0})
    categories = [{"id": 50 - index, "name": name} for index, name in enumerate(dataset.names)]
    path = data.with_name("annotations.json")
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def test_scores_and_saved_results_agree_with_faster_coco_eval(demo_onnx, data, tmp_path):
    annotations = write_coco_annotations(data)
    (result,) = validate_models(demo_onnx, annotations, output_dir=tmp_path, save_json=True).models
    ground_truth = COCO(str(annotations))
    evaluation = COCOeval_faster(ground_truth, ground_truth.loadRes(str(tmp_path / "predictions.json")), "bbox")
    evaluation.run()
    assert 0.3 < evaluation.stats[0] < 1
    assert result.overall.scores == pytest.approx(
        {"mAP50-95": evaluation.stats[0], "mAP50": evaluation.stats[1]}, abs=1e-4
    )
    expected = {
        name: value
        for name, value in zip(("small", "medium", "large"), evaluation.stats[3:6], strict=True)
        if value >= 0
    }
    assert len(expected) > 1
    assert {name: scores["mAP50-95"] for name, scores in result.scores_by_size.items()} == pytest.approx(
        expected, abs=1e-4
    )


def test_precision_recall_and_confusion_of_known_errors(demo_onnx, data, tmp_path):
    """The labels are the model's own detections, with one of them moved to another class."""
    shutil.copytree(data.parent / "images/val", tmp_path / "images")
    detector = Detector(demo_onnx, conf_thres=0.6, iou_thres=0.6)
    counts = run(detector, tmp_path / "images", save_images=False, save_txt=True, output_dir=tmp_path).counts
    path = next(path for path in sorted((tmp_path / "labels").iterdir()) if path.read_text().startswith("0"))
    path.write_text("1" + path.read_text()[1:])
    (tmp_path / "data.yaml").write_text(json.dumps({"val": "images", "names": detector.names}))
    (result,) = validate_models(demo_onnx, tmp_path / "data.yaml", conf_thres=0.6).models
    first, second, third = result.classes
    assert (result.overall.images, result.overall.instances) == (40, counts.total())
    assert (first.precision, first.recall) == pytest.approx((first.instances / (first.instances + 1), 1))
    assert (second.recall, third.recall) == pytest.approx((1 - 1 / second.instances, 1))
    assert (second.name, first.name, 1) in result.confusion
    assert sum(count for label, predicted, count in result.confusion if label == predicted) == counts.total() - 1


def test_several_models_share_each_decoded_image_and_are_timed(demo_onnx, data, tmp_path, monkeypatch):
    read_counts, read_image = Counter(), job.read_image
    monkeypatch.setattr(job, "read_image", lambda path: read_counts.update([path]) or read_image(path))
    monkeypatch.setattr(job, "_TIMING_SECONDS", 0.01)
    fp16 = WEIGHTS.with_name("demo-fp16.onnx")
    report = validate_models([demo_onnx, WEIGHTS, fp16], data, output_dir=tmp_path)
    assert set(read_counts.values()) == {1}
    assert [result.is_simulated for result in report.models] == [False, False, True]
    assert report.models[0].difference is None and report.models[1].difference.change == pytest.approx(0, abs=1e-4)
    assert all(result.latency_seconds and result.images_per_second and result.file_size for result in report.models)
    assert "fp16.onnx (simulated) | FP16" in (tmp_path / "val.md").read_text()


def test_onnx_file_needs_no_pytorch(demo_onnx, data):
    code = f"from exporter.validation import *; validate_models({str(demo_onnx)!r}, {str(data)!r}, output_dir='out')"
    assert run_python(f"import sys; sys.modules['torch'] = None; {code}").stderr == ""


def test_simulated_engine_scores_as_its_onnx_file(demo_onnx, pretend_engine, data, tmp_path):
    """TensorRT is a mock, and the kernels run from their PTX on the CPU."""
    (tmp_path / "val.txt").write_text("\n".join(map(str, sorted(data.parent.glob("images/val/*"))[:2])))
    (tmp_path / "data.yaml").write_text(
        json.dumps({"val": "val.txt", "names": Detector(demo_onnx, device="cpu").names})
    )
    entries = []
    for model, device in ((pretend_engine(demo_onnx), None), (demo_onnx, "cpu")):
        validate_models(model, tmp_path / "data.yaml", device=device, output_dir=tmp_path, save_json=True)
        entries.append(json.loads((tmp_path / "predictions.json").read_text()))
    assert len({tuple(entry["bbox"]) for entry in entries[1]}) < len(entries[1]) == len(entries[0])  # multi-label
    np.testing.assert_allclose(*([entry["score"] for entry in side] for side in entries), atol=1e-4)


def test_single_cls_merges_labels_and_predictions(export_variant, demo_onnx, data):
    swapped = export_variant(lambda weight, bias: None, names=("a", "b", "c"))
    merged = [validate_models(model, data, single_cls=True).models[0] for model in (demo_onnx, swapped)]
    assert [row.name for row in merged[0].classes] == ["item"]
    assert merged[0].overall == merged[1].overall and merged[0].overall.scores["mAP50"] > 0.9


@pytest.mark.parametrize(
    ("head", "metric", "key"),
    [("Segment", "Mask", "segmentation"), ("Pose", "Keypoint", "keypoints"), ("OBB", "ProbIoU", "rbox")],
)
def test_task_is_measured_by_its_own_similarity(export_task, make_task_dataset, head, metric, key, tmp_path):
    output_directory = tmp_path / "out"
    report = validate_models(
        export_task(head).onnx, make_task_dataset(head), max_det=20, output_dir=output_directory, save_json=True
    )
    (result,) = report.models
    assert report.metric == f"{metric} mAP50-95"
    assert result.overall.scores["mAP50"] > 0.1 and result.box_scores["mAP50"] > 0.1
    assert key in json.loads((output_directory / "predictions.json").read_text())[0]


def test_classifier_has_top_1_and_top_5(export_task, images, tmp_path):
    path = export_task("Classify").onnx
    for index, image in enumerate(sorted(images.iterdir())):
        detector = Detector(path)
        directory = tmp_path / "data/val" / detector.name(detector(image).class_id[int(index < 3)])
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, directory)
    report = validate_models(path, tmp_path / "data", output_dir=tmp_path / "first")
    assert report.models[0].overall.scores == pytest.approx({"Top-1": 6 / 9, "Top-5": 1})
    requirements = Requirements(baseline=tmp_path / "first/val.json", min_map=70)
    assert [stage.status for stage in validate_models(path, tmp_path / "data", requirements=requirements).stages] == [
        "failed",
        "passed",
    ]
    with pytest.raises(InputError, match="differ in their task"):
        validate_models([path, export_task("Pose").onnx], tmp_path / "data")


@pytest.mark.slow
def test_yolov8n_passes_against_yolov5n_and_not_the_reverse(real, tmp_path):
    data = real / "coco500/data.yaml"
    old = export(real / "weights/official/yolov5n.pt", include=["onnx"], output_dir=tmp_path).onnx
    report = validate_models(old, data, output_dir=tmp_path / "old")
    assert report.models[0].overall.scores["mAP50-95"] == pytest.approx(0.2876, abs=0.001)
    new, requirements = export_real(real, "yolov8n", tmp_path), Requirements(baseline=tmp_path / "old/val.json")
    assert validate_models(new, data, requirements=requirements, output_dir=tmp_path / "new").passed
    assert validate_models(old, data, requirements=Requirements(baseline=tmp_path / "new/val.json")).status == "failed"
