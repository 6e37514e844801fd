"""The task-aligned loss of one branch's logits."""

import torch
from torch import Tensor
from torch.nn import functional

from exporter.core.boxes import Size
from exporter.core.hyperparameters import LossSettings
from exporter.families.anchor_free.assignment import AssignmentRule, PositiveCells, assign_cells
from exporter.families.anchor_free.head import SIDE_COUNT, AnchorFreeHead
from exporter.families.anchor_free.torch_decode import TorchDecoder, convert_to_boxes, convert_to_distances
from exporter.training.loss import compute_ciou

_BIN_MARGIN = 0.01
"""A distance target stays this far below the last bin, so that it has a bin above it."""


def convert_labels_to_pixels(labels: Tensor, size: Size) -> Tensor:
    """Scale the boxes of `labels`, rows of image, class and normalized cx, cy, w, h, to an input of `size`."""
    return labels * labels.new_tensor([1, 1, *size[::-1] * 2])


def encode_distances(distances: Tensor, bin_count: int) -> Tensor:
    """Clamp each distance to the bins' range, and return it as a distribution over its two neighbors: [..., bins]."""
    bins = torch.arange(bin_count, device=distances.device)
    return (1 - (distances.clamp(0, bin_count - 1 - _BIN_MARGIN)[..., None] - bins).abs()).clamp(min=0)


def compute_branch_loss(
    box_logits: Tensor,
    class_logits: Tensor,
    labels: Tensor,
    head: AnchorFreeHead,
    size: Size,
    rule: AssignmentRule,
    settings: LossSettings,
) -> tuple[Tensor, PositiveCells]:
    """Return the box, class and distance terms with their gains applied, and the assignment.

    The logits are FP32 tensors of [batch, channels, rows]. `labels` are as `convert_labels_to_pixels` takes them.
    """
    decoder, labels = TorchDecoder(head, size, labels.device), convert_labels_to_pixels(labels, size)
    with torch.no_grad():
        boxes, scores = decoder.decode_boxes(box_logits), class_logits.sigmoid().mT
    cells = assign_cells(boxes, scores, labels, decoder.centers * decoder.strides, head, rule)
    centers, strides = decoder.centers[cells.row_index], decoder.strides[cells.row_index]
    target_boxes, class_ids = labels[cells.label_index, 2:] / strides, labels[cells.label_index, 1].long()
    cell_logits = box_logits[cells.image_index, :, cells.row_index]
    distances, target_distances = decoder.decode_distances(cell_logits.T), convert_to_distances(target_boxes, centers)
    if head.bin_count > 1:
        log_probabilities = cell_logits.reshape(-1, SIDE_COUNT, head.bin_count).log_softmax(dim=2)
        side_losses = -(encode_distances(target_distances, head.bin_count) * log_probabilities).sum(dim=2)
    else:
        side_losses = compute_side_errors(distances * strides, target_distances * strides, size)
    # Binary cross-entropy is softplus(logit) - target * logit, and most targets are 0.
    target_logits = class_logits[cells.image_index, class_ids, cells.row_index]
    class_loss = functional.softplus(class_logits).sum() - cells.class_target @ target_logits
    overlap = compute_ciou(convert_to_boxes(distances, centers), target_boxes)
    return combine_terms(overlap, class_loss, side_losses, cells, settings), cells


def compute_side_errors(distances: Tensor, target_distances: Tensor, size: Size) -> Tensor:
    """Return the errors of distances in pixels, as fractions of the input's width or height."""
    return (distances - target_distances).abs() / distances.new_tensor(size[::-1] * 2)


def combine_terms(
    overlap: Tensor, class_loss: Tensor, side_losses: Tensor, cells: PositiveCells, settings: LossSettings
) -> Tensor:
    box_loss, distance_loss = cells.class_target @ (1 - overlap), cells.class_target @ side_losses.mean(dim=1)
    terms = torch.stack([settings.box * box_loss, settings.cls * class_loss, settings.dfl * distance_loss])
    return terms / cells.class_target.sum().clamp(min=1)
