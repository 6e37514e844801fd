import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.nms import Thresholds
from exporter.core.output_spec import ImageOutput
from exporter.data.labels import Sample
from exporter.demo import WEIGHTS
from exporter.demo.shapes import draw_scene
from exporter.evaluation.tolerances import DEFAULT_TOLERANCES
from exporter.export import export
from exporter.families.yolov5.assignment import compute_output_loss
from exporter.families.yolov5.round_trip_stage import check_round_trip
from exporter.model.checkpoint import load_checkpoint
from exporter.parity.case import Case
from exporter.parity.image_result import ImageResult, make_image_result
from exporter.parity.missed_labels import MISS_REASONS, classify_misses
from exporter.parity.model_under_test import open_onnx_model
from exporter.parity.stages.detections import DetectionAccumulator
from exporter.training.loss import by_slot, compute_loss

SIZE = (640, 640)


def make_case(*boxes):
    """Return a case with labels of class 0, given as cx, cy, w, h in pixels."""
    labels = np.array([[0, *np.divide(box, 640)] for box in boxes], np.float32).reshape(-1, 5)
    return Case(Sample(Path("a.jpg"), labels), Letterbox.from_sizes(SIZE, SIZE), labeled=True)


def make_result(*scores):
    boxes = np.array([[100 * index, 0, 100 * index + 50, 50] for index in range(len(scores))], np.float32)
    return ImageResult(None, None, Detections(boxes, np.array(scores, np.float32), np.zeros(len(scores), np.int64)))


@pytest.mark.parametrize(
    ("expected_score", "actual_score", "summary"),
    [
        (0.2501, 0.2499, "0 lost, 0 extra, 1 threshold flips"),
        (0.2499, 0.2501, "0 lost, 0 extra, 1 threshold flips"),
        (0.6, 0.24, "1 lost, 0 extra, 0 threshold flips"),
        (0.24, 0.6, "0 lost, 1 extra, 0 threshold flips"),
        (0.23, 0.24, "Reproduces 1 of PyTorch's 1 detections: 0 lost, 0 extra, 0 threshold flips"),
    ],
)
def test_threshold_flip_is_not_counted_as_lost_or_extra(expected_score, actual_score, summary):
    accumulator = DetectionAccumulator(["cat"], Thresholds())
    accumulator.add_image(make_case(), make_result(0.9, actual_score), make_result(0.9, expected_score), [])
    text, limit_count = re.subn(r" \(limit [\d.]+\)", "", accumulator.make_stage(DEFAULT_TOLERANCES["fp32"]).summary)
    assert text.endswith(summary) and limit_count == 2


def test_unassigned_and_colliding_labels_are_listed_without_failing(tmp_path):
    model = open_onnx_model(export(WEIGHTS, imgsz=640, include=["onnx"], output_dir=tmp_path).onnx, None, SIZE)
    case = make_case((320, 320, 400, 6), (100, 100, 2, 2), (501, 501, 30, 30), (502, 502, 32, 32))
    stage = check_round_trip(model, load_checkpoint(WEIGHTS), [case], DEFAULT_TOLERANCES["fp32"])
    assert stage.status == "passed"
    assert [row[2:] for row in stage.tables[1].rows] == [("400x6", "62x45", 7.5), ("2x2", "10x13", 6.5)]
    assert stage.findings[1].startswith("2 labels share a slot")


def test_classify_misses_returns_each_reason():
    head = load_checkpoint(WEIGHTS).head
    detected, suppressed, unassignable, colliding, low_score = (
        (100, 100, 60, 60),
        (115, 100, 60, 60),
        (320, 320, 400, 6),
        (501, 501, 30, 30),
        (300, 500, 50, 50),
    )
    case, output = (
        make_case(detected, suppressed, unassignable, colliding, (502, 502, 30, 30), low_score),
        np.zeros((25200, 8), np.float32),
    )
    output[:3, :6] = [[*detected, 0.9, 1], [*suppressed, 0.8, 1], [*low_score, 0.1, 1]]
    result = make_image_result(ImageOutput(output), [0], case, head, load_checkpoint(WEIGHTS).loss, Thresholds())
    assert [
        MISS_REASONS[index]
        for index in classify_misses(output, result, case, replace(load_checkpoint(WEIGHTS), head=head), Thresholds())
    ] == [
        "only PyTorch detects it, through a lost detection, a threshold flip or a moved box",
        "NMS suppressed it",
        "no anchor was assignable",
        "its slots collided",
        "its slots collided",
        "PyTorch scored it low too",
    ]


def test_loss_of_decoded_rows_equals_training_loss():
    model, (image, labels) = load_checkpoint(WEIGHTS), draw_scene(5)
    case = Case(Sample(Path("a"), labels), Letterbox.from_sizes(image.shape[:2], (160, 192)), labeled=True)
    tensor = to_tensor([image], case.size)
    with torch.no_grad():
        loss = compute_loss(
            by_slot(model.network(torch.from_numpy(tensor)), model.head), case.labels, model.head, model.loss
        )
    actual = compute_output_loss(model.predict(tensor)[0], case, model.head, model.loss)
    np.testing.assert_allclose(actual.terms, [loss.box, loss.objectness, loss.classes], rtol=1e-3)


def test_losing_the_only_detection_is_not_sampling_error():
    accumulator = DetectionAccumulator(["cat"], Thresholds())
    accumulator.add_image(make_case(), make_result(0.1), make_result(0.9), [])
    assert accumulator.make_stage(DEFAULT_TOLERANCES["fp32"]).problems == ["lost detections: 1, limit 0"]


@pytest.mark.parametrize("fraction", [1, np.inf])
def test_tolerance_of_one_or_infinity_allows_losing_all_detections(fraction):
    accumulator = DetectionAccumulator(["cat"], Thresholds())
    accumulator.add_image(make_case(), make_result(0.1), make_result(0.9), [])
    assert (
        accumulator.make_stage(replace(DEFAULT_TOLERANCES["fp32"], lost_share=fraction, extra_share=fraction)).status
        == "passed"
    )
