"""Task-aligned assignment: the cells that learn each label, chosen by how well they already predict it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.core.output_spec import BOX_COLUMN_COUNT
from exporter.core.rotated_boxes import compute_probiou
from exporter.families.anchor_free.head import AnchorFreeHead
from exporter.training.loss import compute_ciou

_SCORE_EXPONENT, _OVERLAP_EXPONENT = 0.5, 6
_MAX_PAIRS_PER_CHUNK = 1 << 22
_EPSILON = 1e-9


@dataclass(frozen=True)
class AssignmentRule:
    cell_count: int
    """The number of best aligned cells that a label takes."""
    keeps_best_only: bool = False
    """Whether a label keeps only one of them, once cells that several labels took are settled."""


ONE_TO_MANY, ONE_TO_ONE = AssignmentRule(10), AssignmentRule(7, keeps_best_only=True)


@dataclass(frozen=True, eq=False)
class PositiveCells:
    """One entry for each cell that is assigned to a label, in the order of images and rows."""

    image_index: Tensor
    row_index: Tensor
    label_index: Tensor
    class_target: Tensor


def get_assignment_rule(head: AnchorFreeHead) -> AssignmentRule:
    return ONE_TO_ONE if head.is_one_to_one else ONE_TO_MANY


def compute_overlap(first: Tensor, second: Tensor) -> Tensor:
    """Return the CIoU of paired boxes or, if they have angles, their ProbIoU, which has no gradient."""
    if first.shape[1] == BOX_COLUMN_COUNT:
        return compute_ciou(first, second)
    return torch.from_numpy(compute_probiou(first.numpy(), second.numpy()))


@torch.no_grad()
def assign_cells(
    boxes: Tensor, scores: Tensor, labels: Tensor, points: Tensor, head: AnchorFreeHead, rule: AssignmentRule
) -> PositiveCells:
    """Assign cells to `labels`: rows of image, class, cx, cy, w, h, and for oriented boxes the angle.

    `boxes` are [batch, rows, 4 or 5], `scores` [batch, rows, classes], and `points` the cell centers. All
    coordinates are pixels. Cells whose alignment is 0 are never taken, since their target would be 0.
    """
    row_count, images, class_ids = len(points), labels[:, 0].long(), labels[:, 1].long()

    def measure_pairs(label_index: Tensor, row_index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the overlap and the alignment of pairs of a label and a cell."""
        image_index = images[label_index]
        overlap = compute_overlap(labels[label_index, 2:], boxes[image_index, row_index]).clamp_(min=0)
        score = scores[image_index, row_index, class_ids[label_index]]
        return overlap, score**_SCORE_EXPONENT * overlap**_OVERLAP_EXPONENT

    # A label narrower than the second stride is widened for this test, so that it contains some cell's center.
    half_sizes = labels[:, 4:6].clamp(min=head.strides[:2][-1]) / 2
    cell_count = len(boxes) * row_count
    claim_counts, claimants, best_labels = (images.new_zeros(cell_count) for _ in range(3))
    best_overlaps = boxes.new_zeros(cell_count)
    for chunk in torch.arange(len(labels), device=labels.device).split(max(1, _MAX_PAIRS_PER_CHUNK // row_count)):  # type: ignore[no-untyped-call, unused-ignore]
        x, y = (points[:, axis] - labels[chunk, 2 + axis, None] for axis in range(2))
        if head.task_name == "obb":
            cos, sin = labels[chunk, 6:].cos(), labels[chunk, 6:].sin()
            x, y = x * cos + y * sin, y * cos - x * sin
        is_inside_x, is_inside_y = x.abs() < half_sizes[chunk, :1], y.abs() < half_sizes[chunk, 1:]
        chunk_index, row_index = (is_inside_x & is_inside_y).nonzero(as_tuple=True)
        label_index = chunk[chunk_index]
        overlap, alignment = measure_pairs(label_index, row_index)
        cells = images[label_index] * row_count + row_index
        best_overlaps.scatter_reduce_(0, cells, overlap, "amax")
        is_best = overlap == best_overlaps[cells]
        best_labels.scatter_reduce_(0, cells[is_best], label_index[is_best], "amin", include_self=False)

        alignments = boxes.new_zeros(len(chunk), row_count).index_put_((chunk_index, row_index), alignment)
        top_alignments, top_rows = alignments.topk(min(rule.cell_count, row_count))
        chunk_index, rank = (top_alignments > 0).nonzero(as_tuple=True)
        cells = images[chunk[chunk_index]] * row_count + top_rows[chunk_index, rank]
        claim_counts += cells.bincount(minlength=cell_count)
        claimants[cells] = chunk[chunk_index]

    (cells,) = claim_counts.nonzero(as_tuple=True)
    label_index = torch.where(claim_counts[cells] > 1, best_labels[cells], claimants[cells])
    overlap, alignment = measure_pairs(label_index, cells % row_count)

    def get_label_maximum(values: Tensor) -> Tensor:
        return values.new_zeros(len(labels)).scatter_reduce_(0, label_index, values, "amax")[label_index]

    if rule.keeps_best_only:
        best_cells = torch.where(alignment == get_label_maximum(alignment), cells, -1)
        is_best = cells == get_label_maximum(best_cells)
        cells, label_index, overlap, alignment = (
            values[is_best] for values in (cells, label_index, overlap, alignment)
        )
    class_target = alignment * get_label_maximum(overlap) / (get_label_maximum(alignment) + _EPSILON)
    return PositiveCells(cells // row_count, cells % row_count, label_index, class_target)
