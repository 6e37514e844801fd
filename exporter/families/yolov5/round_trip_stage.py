"""Stage 3: the target round trip through the graph's decode, and the labels that training cannot assign."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch

from exporter.core.boxes import Floats
from exporter.evaluation.round_trip import SCORE_TOLERANCE
from exporter.evaluation.tolerances import Tolerances
from exporter.families.yolov5.assignment import count_slots
from exporter.families.yolov5.head import Yolov5Head, get_yolov5_head
from exporter.families.yolov5.round_trip import RoundTripRunner, make_synthetic_labels
from exporter.model.checkpoint import Checkpoint
from exporter.parity.case import Case
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.stages.round_trip import LevelErrors, make_round_trip_stage
from exporter.parity.verdict import MAX_LISTED_LABELS
from exporter.reports.stages import Cell, Stage, Table
from exporter.training.targets import build_targets, compute_anchor_ratios

_LABELS_PER_BATCH = 2048


def check_round_trip(model: ModelUnderTest, checkpoint: Checkpoint, cases: Sequence[Case], limits: Tolerances) -> Stage:
    """Run stage 3. Labels are processed in batches, so time is linear in their count and memory is constant."""
    head = get_yolov5_head(checkpoint.head)
    findings, tables = _summarize_assignment(cases, checkpoint)
    levels = _measure_levels(model, head, cases, limits.round_trip_px)
    return make_round_trip_stage(model, head.strides, levels, limits, findings, tables)


def _measure_levels(
    model: ModelUnderTest, head: Yolov5Head, cases: Sequence[Case], pixel_limit: float
) -> list[LevelErrors] | None:
    """Return None if the decode cannot be run."""
    if model.graph is None:
        return None
    runner, levels = RoundTripRunner(model.graph, head, model.size), [LevelErrors() for _ in head.strides]
    for labels in chain([make_synthetic_labels(head, model.size)], (labels for _, labels in _batch_labels(cases))):
        result = runner.run_labels(labels)
        if result is None:
            return None
        for index, (stride, level) in enumerate(zip(head.strides, levels, strict=True)):
            actual, expected = result.actual[result.level == index], result.expected[result.level == index]
            level.add_batch(
                actual, expected, pixel_limit, partial(_diagnose_faults, actual, expected, stride, pixel_limit)
            )
    return levels


def _batch_labels(cases: Sequence[Case]) -> Iterator[tuple[Sequence[Case], torch.Tensor]]:
    """Yield batches of cases with about `_LABELS_PER_BATCH` labels, and their labels. Column 0 indexes the batch."""
    start = label_count = 0
    for end, case in enumerate(cases, 1):
        label_count += len(case.sample.labels)
        if label_count >= _LABELS_PER_BATCH or end == len(cases):
            batch, start, label_count = cases[start:end], end, 0
            labels = [case.labels.index_fill(1, torch.tensor(0), index) for index, case in enumerate(batch)]
            yield batch, torch.cat(labels)


def _diagnose_faults(actual_rows: Floats, expected_rows: Floats, stride: int, pixel_limit: float) -> list[str]:
    """Return descriptions of the decode errors of one level."""
    faults = []
    for part, columns, limit in (
        ("centres", slice(2), pixel_limit),
        ("sizes", slice(2, 4), pixel_limit),
        ("scores", slice(4, None), SCORE_TOLERANCE),
    ):
        actual, expected = actual_rows[:, columns].astype(float), expected_rows[:, columns].astype(float)
        if np.allclose(actual, expected, 0, limit):
            continue
        shift, factor = np.median(actual - expected, axis=0), (actual * expected).sum() / (expected * expected).sum()
        cells = (actual - expected) / stride
        if part == "centres" and np.allclose(actual, expected + shift, 0, limit):
            faults.append(f"shifts centres by {shift[0]:+.2f}, {shift[1]:+.2f} px")
        elif np.allclose(actual, expected * factor, 0, limit):
            faults.append(f"multiplies {part} by {factor:.3g}")
        elif part == "centres" and cells.round().any() and np.allclose(cells, cells.round(), 0, 0.01):
            faults.append("adds the wrong cell to centres: its grid is transposed or out of order")
        elif np.allclose(np.sort(actual, axis=1), np.sort(expected, axis=1), 0, limit):
            faults.append(f"puts the columns of {part} in another order")
        else:
            faults.append(f"gives wrong {part}")
    return faults


def _summarize_assignment(cases: Sequence[Case], checkpoint: Checkpoint) -> tuple[list[str], list[Table]]:
    """Return findings and tables on unassigned and colliding labels. These do not depend on the export."""
    head = get_yolov5_head(checkpoint.head)
    anchors = torch.tensor(head.anchors, dtype=torch.float32).view(-1, 2)
    unassigned: list[tuple[Cell, ...]] = []
    collision_count = unassigned_count = 0
    for batch, labels in _batch_labels(cases):
        canvas = batch[0].size
        levels = build_targets(labels, head, canvas, checkpoint.loss.anchor_t)
        slot_counts, shared_counts = count_slots(levels, len(labels), head, canvas)
        collision_count += int((shared_counts > 0).sum())
        unassigned_count += int((slot_counts == 0).sum())
        for label in labels[slot_counts == 0][: MAX_LISTED_LABELS - len(unassigned)]:
            case, size = batch[int(label[0])], label[4:] * torch.tensor(canvas[::-1])
            ratio, nearest = compute_anchor_ratios(size[None], anchors)[:, 0].min(dim=0)
            sides = (f"{width:.4g}x{height:.4g}" for width, height in (size, anchors[nearest]))
            unassigned.append((str(case.sample.image), checkpoint.names[int(label[1])], *sides, round(float(ratio), 2)))
    findings = []
    if collision_count:
        findings.append(
            f"{collision_count} labels share a slot with another. Both are kept, as in training; "
            "the export is not at fault"
        )
    if not unassigned:
        return findings, []
    table = Table("Labels that no anchor takes", ("Image", "Class", "Size, px", "Nearest anchor", "Ratio"), unassigned)
    return [f"{unassigned_count} labels match no anchor, so training never saw them", *findings], [table]
