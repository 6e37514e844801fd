from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox
from exporter.core.masks import crop_masks
from exporter.data.labels import Sample, to_pixels
from exporter.evaluation.metrics import (
    bootstrap_map_difference,
    compute_accuracy,
    compute_precision_curve,
    match_detections,
)
from exporter.tasks.segment.metrics import match_masks

SIZE = (128, 256)


def make_images(count, noise, seed=0, *, on_grid=False):
    """Yield samples with noisy copies of their labels and false positives. Labels do not depend on `noise`.

    With `on_grid`, coordinates take few values, so that IoUs tie with each other and with the thresholds.
    """
    random = np.random.default_rng(seed)

    def make_labels(label_count, class_count):
        class_ids = random.integers(class_count, size=(label_count, 1))
        if on_grid:
            boxes = random.integers([7, 7, 5, 5], [10, 10, 8, 8], (label_count, 4)) / 16
        else:
            boxes = random.uniform([0.2, 0.2, 0.05, 0.05], [0.8, 0.8, 0.3, 0.3], (label_count, 4))
        return np.hstack([class_ids, boxes]).astype(np.float32)

    for _ in range(count):
        sample = Sample(Path("x"), make_labels(random.integers(6), 3), make_labels(random.integers(2), 3))
        rows = np.vstack([sample.labels, sample.labels, sample.crowds, make_labels(random.integers(4), 4)])
        rows = rows[random.permutation(len(rows))[1:]]
        offsets = random.uniform(-1, 1, (len(rows), 4)).astype(np.float32)
        corners = to_pixels(rows, SIZE) + noise * (offsets.round() if on_grid else offsets)
        scores = np.sort(random.integers(1, 50, len(rows)) / 50)[::-1].astype(np.float32)
        yield sample, SIZE, Detections(corners, scores, rows[:, 0].astype(np.int64))


def to_polygon(box):
    x1, y1, x2, y2 = box
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def add_masks(sample, size, detections):
    """Fill each label's and each detection's box."""
    outlines = tuple((np.reshape(to_polygon(box), (4, 2)) / size[::-1],) for box in to_pixels(sample.labels, size))
    prototypes, coefficients = np.full((1, *size), 9, np.float32), np.ones((len(detections), 1), np.float32)
    letterbox = Letterbox.from_sizes(size, size)
    masks = crop_masks(coefficients, detections.xyxy, lambda window: prototypes[:, window[0], window[1]], 1, letterbox)
    return replace(sample, outlines=outlines), size, replace(detections, masks=masks)


def run_reference_evaluation(images, iou_type):
    ground_truth, predictions = [], []

    def add_annotation(annotations, image_id, class_id, box, **fields):
        bbox = [box[0], box[1], box[2] - box[0], box[3] - box[1]]
        ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(class_id)}
        annotations.append({**ids, "bbox": bbox, "area": 1, **fields})

    for image_id, (sample, size, detections) in enumerate(images):
        for is_crowd, labels in enumerate([sample.labels, sample.crowds]):
            for row, box in zip(labels, to_pixels(labels, size).tolist(), strict=True):
                add_annotation(ground_truth, image_id, row[0], box, iscrowd=is_crowd, segmentation=[to_polygon(box)])
        for index, (box, score, class_id) in enumerate(detections):
            segmentation = detections.masks[index].rle() if detections.masks else None
            add_annotation(predictions, image_id, class_id, box, score=score, segmentation=segmentation)
    dataset = {
        "images": [{"id": image_id, "height": SIZE[0], "width": SIZE[1]} for image_id in range(len(images))],
        "categories": [{"id": class_id} for class_id in range(4)],
    }
    evaluation = COCOeval_faster(
        COCO({**dataset, "annotations": ground_truth}), COCO({**dataset, "annotations": predictions}), iou_type
    )
    evaluation.run()
    return evaluation


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_map_and_precision_curve_equal_faster_coco_eval(seed, on_grid, iou_type):
    images = list(make_images(40, noise=8 if on_grid else 3, seed=seed, on_grid=on_grid))
    if iou_type == "segm":
        images = [add_masks(*image) for image in images]
    matches = [(match_masks if iou_type == "segm" else match_detections)(*image) for image in images]
    accuracy, expected = compute_accuracy(matches), run_reference_evaluation(images, iou_type)
    assert 0.1 < accuracy.map50_95 < accuracy.map50 < 1
    assert [accuracy.map50_95, accuracy.map50] == pytest.approx(list(expected.stats[:2]), abs=1e-9)
    np.testing.assert_allclose(
        compute_precision_curve(matches), expected.eval["precision"][0, :, :3, 0, -1].mean(axis=1)
    )


def test_bootstrap_interval_is_paired_and_contains_the_difference():
    accurate, noisy = ([match_detections(*image) for image in make_images(60, noise)] for noise in (1, 3))
    assert bootstrap_map_difference(accurate, accurate) == (0, 0)
    low, high = bootstrap_map_difference(accurate, noisy)
    assert low < compute_accuracy(noisy).map50_95 - compute_accuracy(accurate).map50_95 < high < 0


def test_map_is_zero_without_detections():
    empty = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))
    assert compute_accuracy([match_detections(sample, size, empty) for sample, size, _ in make_images(5, 0)]).map50 == 0
