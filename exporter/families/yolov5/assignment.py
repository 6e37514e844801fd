"""Target assignment and training loss for the gate's labels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from exporter.core.boxes import Floats, Ints, Size
from exporter.core.hyperparameters import LossSettings
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.parity.case import Case, OutputLoss
from exporter.training.loss import compute_slot_loss
from exporter.training.targets import Targets, build_targets, encode, output_rows

_SIGMOID_EPSILON = 1e-5
"""A float32 sigmoid closer than this to 0 or 1 cannot be inverted accurately."""


@lru_cache(maxsize=16)
def build_case_targets(case: Case, head: Yolov5Head, anchor_t: float) -> list[Targets]:
    """Build the targets of `case`. They are cached, since both losses and the miss reasons use them."""
    return build_targets(case.labels, head, case.size, anchor_t)


def count_slots(levels: Sequence[Targets], label_count: int, head: Yolov5Head, size: Size) -> tuple[Ints, Ints]:
    """Return, for each label, the number of slots assigned to it and how many of those it shares with another label."""
    label, image = (torch.cat([getattr(targets, name) for targets in levels]).numpy() for name in ("label", "image"))
    slot = image * sum(head.count_level_rows(size)) + torch.cat(output_rows(levels, head, size)).numpy()
    slot, label = np.divmod(np.unique(slot * label_count + label), max(1, label_count))
    _, slot_indices, labels_per_slot = np.unique(slot, return_inverse=True, return_counts=True)
    return np.bincount(label, minlength=label_count), np.bincount(
        label[labels_per_slot[slot_indices] > 1], minlength=label_count
    )


@torch.inference_mode()
def compute_output_loss(output: Floats, case: Case, head: Yolov5Head, settings: LossSettings) -> OutputLoss:
    """Return the training loss of decoded rows. They are converted back to logits where the loss reads them."""
    decoded, assigned = torch.from_numpy(output), build_case_targets(case, head, settings.anchor_t)
    slots = []
    for targets, indices, stride in zip(assigned, output_rows(assigned, head, case.size), head.strides, strict=True):
        rows = decoded[indices]
        box = rows[:, :4] / stride
        box[:, :2] -= torch.stack([targets.gi, targets.gj], dim=1)
        slots.append(
            torch.cat(
                [encode(replace(targets, box=box), _SIGMOID_EPSILON), rows[:, OBJECTNESS:].logit(_SIGMOID_EPSILON)],
                dim=1,
            )
        )
    levels = torch.split(decoded[:, OBJECTNESS].contiguous().logit(_SIGMOID_EPSILON), head.count_level_rows(case.size))
    grids = [
        level.view(1, head.num_anchors, *grid)
        for level, grid in zip(levels, head.get_grid_sizes(case.size), strict=True)
    ]
    loss = compute_slot_loss(slots, grids, assigned, head, settings)
    return OutputLoss(torch.stack([loss.box, loss.objectness, loss.classes]).numpy())
