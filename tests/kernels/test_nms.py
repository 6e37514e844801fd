import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from exporter.core.built_in_nms import NON_FINITE, unpack_nms_outputs
from exporter.core.nms import Thresholds, select_detections
from exporter.core.output_spec import OutputSpec
from exporter.families.anchor_free.output_specs import DETECTION_SPEC as ANCHOR_FREE_SPEC
from exporter.families.yolov5.head import DETECTION_SPEC
from exporter.runtime.gpu.nms_stage import get_row_layout
from tests.support.rows import make_crowd, make_overflow_rows
from trt_plugins import launches


def run_nms(run, rows, limits, spec=DETECTION_SPEC):
    """The four outputs. Every buffer starts out holding rubbish."""
    layout = get_row_layout(spec, rows.shape)
    batch, count, classes = len(rows), layout.row_count, np.arange(layout.class_count)
    expected = run.put(np.isin(classes, classes if limits.classes is None else limits.classes))
    candidates = launches.CandidateBuffers(
        *(run.put(np.full((batch, count, item), -7, np.int32)) for item in (4, 1, 1, 1))
    )
    output_shape = (batch, limits.max_det)
    shapes = [
        ((batch, 1), np.int32),
        ((*output_shape, 4), np.float32),
        (output_shape, np.float32),
        (output_shape, np.int32),
    ]
    outputs = [np.full(shape, -7, dtype) for shape, dtype in shapes]
    detection_buffers = launches.DetectionBuffers(*map(run.put, outputs))
    run.launch(
        launches.make_score_launch(
            run.put(rows), batch, rows.dtype.name, layout, expected, limits.conf_thres, candidates
        )
    )
    run.launch(
        launches.make_nms_launch(
            candidates, batch, count, limits.max_det, limits.iou_thres, limits.agnostic_nms, detection_buffers
        )
    )
    return list(map(run.get, detection_buffers, outputs))


def assert_exact(run, rows, limits, spec=DETECTION_SPEC):
    outputs = run_nms(run, np.ascontiguousarray(rows.swapaxes(spec.column_axis, -1)), limits, spec)
    detections = [list(item) for item in unpack_nms_outputs(*outputs)]
    assert detections == [list(select_detections(item.astype(np.float32), spec, limits)) for item in rows]
    for image, image_detections in enumerate(detections):
        assert not any(output[image, len(image_detections) :].any() for output in outputs[1:])
    return detections


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([1, 5, 60, 257, 1100]),
    classes=st.integers(1, 4),
    dtype=st.sampled_from([np.float32, np.float16]),
    limits=st.builds(
        Thresholds,
        conf_thres=st.sampled_from([0.25, 0, 0.5, 1]),
        iou_thres=st.sampled_from([0.25, 0, 0.5, 1]),
        max_det=st.sampled_from([20, 1, 7]),
        classes=st.sampled_from([None, (0,), (1, 3)]),
        agnostic_nms=st.booleans(),
    ),
)
def test_equals_the_reference_through_ties(executor, seed, count, classes, dtype, limits):
    assert_exact(executor(), make_crowd(seed, count, classes, field=25)[None].astype(dtype), limits)


def test_equals_the_reference_bit_for_bit_on_values_that_round(executor):
    rows = np.random.default_rng(0).random((1, 400, 8), np.float32)
    rows[..., :4] = rows[..., :4] * 30 + 25
    (detections,) = assert_exact(executor(), rows, Thresholds())
    assert 10 < len(detections) < 100


def test_busy_blank_and_crowded_images_in_one_batch_equal_their_results_alone(executor):
    rows = np.stack([make_crowd(seed, 2200, 2, field=8) for seed in range(4)])
    rows[[0, 2], 30:, 4], rows[1, :, 4], rows[3, :, 4:6] = 0, 0, 1
    detections = assert_exact(executor(), rows, Thresholds(iou_thres=0.2, max_det=12))
    assert [bool(item) for item in detections] == [True, False, True, True]


def test_candidate_count_is_unlimited(executor):
    (detections,) = assert_exact(executor(), make_overflow_rows(6000)[None], Thresholds(max_det=1500))
    assert [box[0] for box, _, _ in detections] == [40, 190]


def test_overlap_equal_to_the_threshold_is_kept(executor):
    rows = np.array([[[2, 2, 4, 4, 1, 0.9], [2, 1, 4, 2, 1, 0.8]]], np.float32)
    assert len(assert_exact(executor(), rows, Thresholds(iou_thres=0.5))[0]) == 2
    assert len(assert_exact(executor(), rows, Thresholds(iou_thres=0.4999999))[0]) == 1


def test_near_identical_boxes_of_class_79_from_fp16_leave_one(executor):
    rows = np.zeros((1, 2, 85), np.float16)
    rows[0, :, :5], rows[..., 84] = [[300, 300, 50, 50, 0.9], [300.5, 300, 50, 50, 0.8]], 1
    assert [class_id for _, _, class_id in assert_exact(executor(), rows, Thresholds())[0]] == [79]


@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (3, np.inf), (4, np.nan), (4, -3), (6, np.nan), (5, 7)])
def test_non_finite_row_marks_only_its_image(executor, column, value):
    rows = np.tile(np.array([9, 9, 4, 4, 0.9, 0.9, 0.1], np.float32), (2, 3, 1))
    rows[1, 2, column] = value
    assert run_nms(executor(), rows, Thresholds())[0].tolist() == [[1], [NON_FINITE]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("classes", [None, (1, 3)])
def test_columns_first_layout_without_objectness_equals_the_reference(executor, dtype, classes):
    rows = np.stack([make_crowd(seed, 300, 3, field=25) for seed in range(2)]).astype(dtype)
    limits = Thresholds(0.5, 0.7, 20, classes)
    assert [len(item) for item in assert_exact(executor(), rows, limits, ANCHOR_FREE_SPEC)] == [20, 20]


@pytest.mark.parametrize(("column", "value"), [(1, np.nan), (2, np.inf), (4, np.nan), (5, 7)])
def test_non_finite_value_in_columns_first_layout_marks_only_its_image(executor, column, value):
    output = np.tile(np.array([9, 9, 4, 4, 0.9, 0.1], np.float32)[:, None], (2, 1, 3))
    output[1, column, 2] = value
    assert run_nms(executor(), output, Thresholds(), ANCHOR_FREE_SPEC)[0].tolist() == [[1], [NON_FINITE]]


def test_objectness_rule_ignores_the_class_column(executor):
    rows = np.array([[[9, 9, 4, 4, 0.75, 0.125], [30, 9, 4, 4, 0.125, 1]]], np.float32)
    (detections,) = assert_exact(executor(), rows, Thresholds(), OutputSpec(score_rule="objectness"))
    assert detections == [([7, 7, 11, 11], 0.75, 0)]
