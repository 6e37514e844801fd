"""Stage 3: the reference's targets through the graph's decode, and the assignments of both sides."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from exporter.core.activations import sigmoid
from exporter.core.error_text import format_with_limit
from exporter.evaluation.round_trip import MAX_LABELS_PER_SLOT, count_earlier_duplicates
from exporter.evaluation.tolerances import Tolerances
from exporter.families.anchor_free.decode_faults import diagnose_level
from exporter.families.anchor_free.head import AnchorFreeHead
from exporter.families.anchor_free.label_targets import make_label_targets, measure_distances
from exporter.families.anchor_free.round_trip import RoundTripResult, RoundTripRunner, start_round_trip
from exporter.parity.case import Assignment, GateTargets
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.stages.round_trip import LevelErrors, make_round_trip_stage
from exporter.reports.stages import Check, Stage

_ANGLE_RANGE = np.radians([-44.5, 134.5], dtype=np.float32)
"""A sigmoid does not reach the ends of its range."""


def check_round_trip(model: ModelUnderTest, head: AnchorFreeHead, targets: GateTargets, limits: Tolerances) -> Stage:
    started = start_round_trip(model.graph, head, model.size) if model.graph else None
    if started is None:
        stage = make_round_trip_stage(model, head.strides, None, limits, [], [])
    else:
        runner, grid_result = started
        results = [grid_result, *_run_reference_targets(runner, head, targets)]
        levels = _measure_levels(runner, results, head, limits.round_trip_px)
        stage = make_round_trip_stage(model, head.strides, levels, limits, [], [])
        stage = _add_extra_check(stage, runner, results, head, limits.round_trip_px)
    pairs = [
        (actual.assignment, expected.assignment)
        for actual, expected in zip(targets.actual_losses, targets.expected_losses, strict=True)
        if actual.assignment and expected.assignment
    ]
    target_sum = sum(float(side.class_target.sum()) for pair in pairs for side in pair)
    if not target_sum:
        return stage
    moved_fraction = sum(_sum_unshared_targets(*pair) for pair in pairs) / target_sum
    unassigned_count = sum(len(case.sample.labels) for case in targets.cases)
    unassigned_count -= sum(len(np.unique(expected.label_index)) for _, expected in pairs)
    findings = [f"{unassigned_count} labels get no cell from PyTorch's predictions; the export is not at fault"]
    moved_text = format_with_limit(moved_fraction, limits.assignment_share, "%", 100)
    return replace(
        stage,
        summary=f"{stage.summary}; class targets on other cells {moved_text}",
        checks=[*stage.checks, Check("share of class targets on other cells", moved_fraction, limits.assignment_share)],
        findings=[*stage.findings, *findings] if unassigned_count else stage.findings,
    )


def _sum_unshared_targets(first: Assignment, second: Assignment) -> float:
    """Return the sum of the class targets of the pairs of cell and label that only one side has."""
    keys = [side.row_index << 32 | side.label_index for side in (first, second)]
    return sum(
        float(side.class_target[~np.isin(own_keys, other_keys)].sum())
        for side, own_keys, other_keys in zip((first, second), keys, reversed(keys), strict=True)
    )


def _add_extra_check(
    stage: Stage, runner: RoundTripRunner, results: list[RoundTripResult], head: AnchorFreeHead, limit: float
) -> Stage:
    """Add the check of the keypoints, angles or mask coefficients, if the head has any. `results[0]` has every cell."""
    if not head.extra_count:
        return stage
    name, grid_result = next(iter(head.output_spec.extra_columns)).replace("_", " "), results[0]
    check = Check(f"worst error of the {name}", float(np.max([result.max_extra_error for result in results])), limit)
    if not check.failed:
        return replace(stage, checks=[*stage.checks, check])
    explanations = (
        grid_result.expected_extras,
        sigmoid(grid_result.expected_extras),
        head.decode_extras(sigmoid(grid_result.extra_values), runner.centers, runner.strides),
    )
    is_explained = np.any(
        [np.abs(grid_result.actual_extras - values).max(axis=0) <= limit for values in explanations], axis=0
    )
    fault = (
        "applies a sigmoid too many to the"
        if is_explained.all() and grid_result.max_extra_error > limit
        else "gives the wrong"
    )
    return replace(stage, checks=[*stage.checks, check], findings=[*stage.findings, f"The decode {fault} {name}"])


def _measure_levels(
    runner: RoundTripRunner, results: list[RoundTripResult], head: AnchorFreeHead, pixel_limit: float
) -> list[LevelErrors]:
    common_fault, levels = _find_common_fault(runner, results[0]), [LevelErrors() for _ in head.strides]
    for result in results:
        for stride, level in zip(head.strides, levels, strict=True):
            in_level = runner.strides[result.row_index, 0] == stride
            actual, expected, distances = (
                values[in_level] for values in (result.actual, result.expected, result.distances)
            )
            centers = runner.centers[result.row_index[in_level]]
            angles = result.expected_extras[in_level] if head.task_name == "obb" else None
            diagnose = partial(
                diagnose_level, actual, expected, distances, centers, angles, stride, head.bin_count, pixel_limit
            )
            level.add_batch(actual, expected, pixel_limit, partial(list, [common_fault]) if common_fault else diagnose)
    return levels


def _find_common_fault(runner: RoundTripRunner, grid_result: RoundTripResult) -> str | None:
    """Return the cause of any error that is not particular to one level."""
    if runner.is_quantized:
        return "is quantized, and 8 bits are too coarse for pixel coordinates and scores"
    actual = np.hstack([grid_result.actual, grid_result.actual_extras])
    if np.allclose(actual.T.ravel(), np.hstack([grid_result.expected, grid_result.expected_extras]).ravel(), 0, 0.05):
        return "has a transposed output: its memory holds [cells, values] under the shape [values, cells]"
    return None


def _run_reference_targets(
    runner: RoundTripRunner, head: AnchorFreeHead, targets: GateTargets
) -> Iterator[RoundTripResult]:
    """Run the cells that the reference's predictions assign. Cells of different images share a run."""
    row_indices, label_boxes, keypoints = [], [], []
    for case, loss in zip(targets.cases, targets.expected_losses, strict=True):
        assert loss.assignment
        labels, label_index = make_label_targets(case, head), loss.assignment.label_index
        row_indices.append(loss.assignment.row_index)
        label_boxes.append(labels.boxes[label_index])
        if labels.keypoints is not None:
            keypoints.append(labels.keypoints[label_index, :, : head.keypoint_dimension].reshape(-1, head.extra_count))
    if not row_indices:
        return
    rows, boxes = np.concatenate(row_indices), np.concatenate(label_boxes)
    extras = np.concatenate(keypoints) if keypoints else None
    if head.task_name == "obb":
        extras = boxes[:, 4:] = boxes[:, 4:].clip(*_ANGLE_RANGE)
    distances = measure_distances(boxes, runner.centers[rows] * runner.strides[rows]) / runner.strides[rows]
    occurrences = count_earlier_duplicates(rows)
    for occurrence in range(min(MAX_LABELS_PER_SLOT, occurrences.max(initial=-1) + 1)):
        in_run = occurrences == occurrence
        yield runner.run_targets(rows[in_run], distances[in_run], None if extras is None else extras[in_run])
