"""YOLOv5's loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from exporter.core.hyperparameters import LossSettings
from exporter.core.output_spec import BOX_COLUMNS
from exporter.training.targets import Targets, build_targets

if TYPE_CHECKING:
    from exporter.families.yolov5.head import Yolov5Head

_THREE_LEVEL_BALANCE, _DEFAULT_LEVEL_BALANCE = (4, 1, 0.4), (4, 1, 0.25, 0.06, 0.02)
_FOCAL_ALPHA = 0.25
_EPSILON = 1e-7


@dataclass(frozen=True, eq=False)
class Loss:
    """The three terms with their gains applied. `total` is their sum times the batch size."""

    box: Tensor
    objectness: Tensor
    classes: Tensor
    total: Tensor


def by_slot(levels: Sequence[Tensor], head: "Yolov5Head") -> list[Tensor]:
    """View a network's outputs as [batch, anchors, ny, nx, 5 + classes]."""
    return [torch.unflatten(level, 1, (head.num_anchors, head.row_length)).movedim(2, 4) for level in levels]


def compute_loss(
    logits: Sequence[Tensor], labels: Tensor, head: "Yolov5Head", settings: LossSettings | None = None
) -> Loss:
    """Compute the loss in FP32. `logits` come from `by_slot`, and `labels` are as `build_targets` takes them."""
    settings = settings or LossSettings()
    ny, nx = logits[0].shape[2:4]
    level_targets = build_targets(labels, head, (ny * head.strides[0], nx * head.strides[0]), settings.anchor_t)
    rows = [targets.gather_slots(level) for level, targets in zip(logits, level_targets, strict=True)]
    return compute_slot_loss(
        rows, [level[..., head.output_spec.objectness_column] for level in logits], level_targets, head, settings
    )


def compute_slot_loss(
    rows: Sequence[Tensor],
    objectness_logits: Sequence[Tensor],
    level_targets: Sequence[Targets],
    head: "Yolov5Head",
    settings: LossSettings,
) -> Loss:
    """Compute the loss from each level's assigned slots (`rows`) and all of its objectness logits."""
    balance = _THREE_LEVEL_BALANCE if len(objectness_logits) == 3 else _DEFAULT_LEVEL_BALANCE
    box = objectness = classes = objectness_logits[0].new_zeros((), dtype=torch.float32)
    for index, (slots, objectness_grid, targets) in enumerate(zip(rows, objectness_logits, level_targets, strict=True)):
        target_values = torch.zeros(objectness_grid.shape, device=objectness_grid.device)
        if len(targets):
            doubled_sigmoids, class_logits = (
                slots[:, BOX_COLUMNS].float().sigmoid() * 2,
                slots[:, head.output_spec.first_class_column :].float(),
            )
            boxes = torch.cat(
                [doubled_sigmoids[:, :2] - 0.5, doubled_sigmoids[:, 2:] ** 2 * targets.anchor_size], dim=1
            )
            ciou = compute_ciou(boxes, targets.box)
            box = box + (1 - ciou).mean()
            _scatter_last_value(target_values, targets, ciou.detach().clamp(min=0))
            if class_logits.shape[1] > 1:
                smoothing = settings.label_smoothing
                class_targets = (
                    functional.one_hot(targets.class_id, class_logits.shape[1]) * (1 - smoothing) + smoothing / 2
                )
                classes = classes + _compute_cross_entropy(
                    class_logits, class_targets.float(), settings.cls_pw, settings.fl_gamma
                )
        weight = balance[min(index, len(balance) - 1)]
        objectness = objectness + weight * _compute_cross_entropy(
            objectness_grid.float(), target_values, settings.obj_pw, settings.fl_gamma
        )
    box, objectness, classes = box * settings.box, objectness * settings.obj, classes * settings.cls
    return Loss(box, objectness, classes, (box + objectness + classes) * len(objectness_logits[0]))


def compute_ciou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the CIoU of paired rows of cx, cy, w, h."""
    (center_a, size_a), (center_b, size_b) = first.chunk(2, dim=1), second.chunk(2, dim=1)
    top_lefts = torch.stack([center_a - size_a / 2, center_b - size_b / 2])
    bottom_rights = torch.stack([center_a + size_a / 2, center_b + size_b / 2])
    intersection = _compute_area((bottom_rights.amin(0) - top_lefts.amax(0)).clamp(min=0))
    iou = intersection / (_compute_area(size_a) + _compute_area(size_b) - intersection + _EPSILON)
    distance = (center_a - center_b).square().sum(1) / (
        (bottom_rights.amax(0) - top_lefts.amin(0)).square().sum(1) + _EPSILON
    )
    angle_a, angle_b = (torch.atan2(size[:, 0], size[:, 1] + _EPSILON) for size in (size_a, size_b))
    aspect = (2 / math.pi * (angle_a - angle_b)).square()
    return iou - distance - aspect * (aspect / (1 - iou + aspect + _EPSILON)).detach()


def _compute_area(size: Tensor) -> Tensor:
    return size[:, 0] * size[:, 1]


def _scatter_last_value(objectness_grid: Tensor, targets: Targets, values: Tensor) -> None:
    """Write `values` to their slots, keeping the last value of a repeated slot.

    Indexed assignment does not guarantee that order on every device.
    """
    order = torch.arange(len(targets), device=objectness_grid.device)
    slots = targets.gather_slots(
        torch.arange(objectness_grid.numel(), device=objectness_grid.device).view_as(objectness_grid)
    )
    last_indices = order.new_zeros(objectness_grid.numel()).scatter_reduce(0, slots, order, "amax")
    objectness_grid.view(-1)[slots] = values[last_indices[slots]]


def _compute_cross_entropy(logits: Tensor, target_values: Tensor, positive_weight: float, gamma: float) -> Tensor:
    """Compute the mean binary cross-entropy, or the focal loss if `gamma` > 0."""
    weight = None if positive_weight == 1 else logits.new_tensor([positive_weight])
    losses = functional.binary_cross_entropy_with_logits(logits, target_values, pos_weight=weight, reduction="none")
    if gamma > 0:
        score = logits.sigmoid()
        error_probability = torch.lerp(score, 1 - score, target_values).clamp(min=_EPSILON)
        losses = (
            losses
            * error_probability**gamma
            * (target_values * _FOCAL_ALPHA + (1 - target_values) * (1 - _FOCAL_ALPHA))
        )
    return losses.mean()
