import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.core.nms import Thresholds
from exporter.core.rotated_boxes import compute_probiou, fit_rotated_boxes, to_polygons
from exporter.tasks.obb.nms import suppress_rotated_boxes


def make_boxes(seed, count):
    random = np.random.default_rng(seed)
    return random.uniform((0, 0, 2, 2, -1), (100, 100, 60, 20, 3), (count, 5)).astype(np.float32)


def compute_probiou_with_matrices(first, second):
    covariances = []
    for _, _, width, height, angle in (first.tolist(), second.tolist()):
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        covariances.append(rotation @ np.diag([width**2 / 12, height**2 / 12]) @ rotation.T)
    mean, offset = np.mean(covariances, axis=0), first[:2] - second[:2]
    shape_term = np.log(np.linalg.det(mean) / np.sqrt(np.linalg.det(covariances).prod())) / 2
    return 1 - np.sqrt(1 - np.exp(-offset @ np.linalg.solve(mean, offset) / 8 - shape_term))


def test_probiou_is_one_minus_the_hellinger_distance():
    first, second = make_boxes(0, 200), make_boxes(1, 200)
    expected = list(map(compute_probiou_with_matrices, first, second))
    assert max(expected) > 0.5
    np.testing.assert_allclose(compute_probiou(first, second), expected, atol=1e-5)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([0, 1, 40, 600]),
    thresholds=st.builds(Thresholds, iou_thres=st.sampled_from([0, 0.1, 0.7, 1]), max_det=st.sampled_from([3, 1000])),
)
def test_suppression_equals_the_comparison_of_all_pairs(seed, count, thresholds):
    boxes, groups = make_boxes(seed, count), np.arange(count) % 2
    expected = [
        index
        for index in range(count)
        if not (compute_probiou(boxes[index], boxes[groups[index] : index : 2]) > thresholds.iou_thres).any()
    ]
    assert suppress_rotated_boxes(boxes, groups, thresholds).tolist() == expected[: thresholds.max_det]


def test_suppressed_box_still_suppresses():
    boxes = np.array([[x, 0, 20, 10, 0] for x in (0, 4, 8)], np.float32)
    assert compute_probiou(boxes[0], boxes[2]) < 0.7 < compute_probiou(boxes[0], boxes[1])
    assert suppress_rotated_boxes(boxes, np.zeros(3, int), Thresholds(iou_thres=0.7)).tolist() == [0]


def test_fitting_inverts_the_conversion_to_polygons():
    boxes = make_boxes(2, 50)
    assert compute_probiou(fit_rotated_boxes(to_polygons(boxes)), boxes) == pytest.approx(1, abs=2e-3)
