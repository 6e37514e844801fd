import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.core.nms import (
    VALIDATION,
    Thresholds,
    select_candidates,
    select_detections,
)
from exporter.core.output_spec import Nms
from exporter.errors import InputError
from exporter.families.yolov5.head import DETECTION_SPEC
from tests.support.rows import make_crowd


def oracle(rows, limits):
    """The contract, one box at a time. Returns the kept rows' boxes, confidences and classes."""
    candidates = []
    for row in rows:
        class_id = int(row[5:].argmax())
        confidence = row[4] * row[5 + class_id]
        if confidence > limits.conf_thres and (limits.classes is None or class_id in limits.classes):
            candidates.append((np.concatenate([row[:2] - row[2:4] / 2, row[:2] + row[2:4] / 2]), confidence, class_id))
    kept = []
    for box, confidence, class_id in sorted(candidates, key=lambda candidate: -candidate[1]):
        rivals = np.array([b for b, _, c in kept if limits.agnostic_nms or c == class_id], np.float32).reshape(-1, 4)
        shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(axis=1)
        union = (rivals[:, 2:] - rivals[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
        if not (shared[shared > 0] / union[shared > 0] > limits.iou_thres).any():
            kept.append((box, confidence, class_id))
    return [(box.tolist(), float(confidence), class_id) for box, confidence, class_id in kept[: limits.max_det]]


@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([0, 1, 5, 60, 700]),
    classes=st.integers(1, 4),
    limits=st.builds(
        Thresholds,
        conf_thres=st.sampled_from([0, 0.25, 0.5, 1]),
        iou_thres=st.sampled_from([0, 0.25, 0.5, 1]),
        max_det=st.sampled_from([1, 7, 1000]),
        classes=st.sampled_from([None, (0,), (1, 3)]),
        agnostic_nms=st.booleans(),
    ),
)
def test_nms_matches_the_oracle(seed, count, classes, limits):
    rows = make_crowd(seed, count, classes, field=80)
    assert list(select_detections(rows, DETECTION_SPEC, limits)) == oracle(rows, limits)


def test_candidate_count_is_unlimited():
    rows = make_crowd(0, 6000, 2, field=1500)
    rows[:, 4:] = 0.6 + 0.4 * rows[:, 4:]
    limits = Thresholds(max_det=6000)
    detections = list(select_detections(rows, DETECTION_SPEC, limits))
    assert 5000 < len(detections) < 6000
    assert detections == oracle(rows, limits)


def test_near_identical_boxes_of_class_79_from_fp16_leave_one():
    rows = np.zeros((2, 85), np.float16)
    rows[:, :5], rows[:, 84] = [[300, 300, 50, 50, 0.9], [300.5, 300, 50, 50, 0.8]], 1
    assert select_detections(rows.astype(np.float32), DETECTION_SPEC, Thresholds()).class_id.tolist() == [79]


def test_one_class_still_multiplies_objectness_by_its_score():
    detections = select_detections(np.array([[10, 10, 4, 4, 0.75, 0.5]], np.float32), DETECTION_SPEC, Thresholds())
    assert list(detections) == [([8, 8, 12, 12], 0.375, 0)]


@pytest.mark.parametrize("wrong", [{"conf_thres": 25}, {"iou_thres": -1}, {"conf_thres": np.nan}, {"max_det": 0}])
def test_thresholds_out_of_range_are_refused(wrong):
    with pytest.raises(InputError):
        Thresholds(**wrong)


def test_validation_keeps_every_class_above_its_threshold():
    detections = select_candidates(
        np.array([[10, 10, 4, 4, 0.5, 0.25, 0.001, 0.5]], np.float32), DETECTION_SPEC, VALIDATION, multi_label=True
    ).to_detections()
    assert (detections.class_id.tolist(), detections.confidence.tolist()) == ([2, 0], [0.25, 0.125])


def test_explicit_thresholds_override_model_defaults_even_at_zero():
    own = Nms(conf_thres=0.5, iou_thres=0.7, max_det=9, agnostic_nms=True)
    assert Thresholds.from_defaults(own, conf_thres=0, iou_thres=None, agnostic_nms=False) == Thresholds(0, 0.7, 9)
    assert Thresholds.from_defaults(None, max_det=None) == Thresholds.from_defaults(Nms()) == Thresholds()
