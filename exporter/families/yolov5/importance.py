"""The weight of an error in each network output. For a score, it is the derivative of the confidence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head

_GEOMETRY_WEIGHT = 0.3
"""The weight of box and mask logits relative to score logits."""


def compute_output_importance(head: Yolov5Head, outputs: Sequence[Tensor]) -> list[Tensor]:
    if head.task == "classify":
        return [outputs[0].softmax(dim=1)]
    weights, mask_weight_squares = [], outputs[0].new_zeros(())
    for level in outputs[: len(head.strides)]:
        slots = torch.unflatten(level, 1, (head.num_anchors, head.row_length))
        objectness, classes = (
            slots[:, :, OBJECTNESS, None].sigmoid(),
            slots[:, :, OBJECTNESS + 1 : head.first_mask_column].sigmoid(),
        )
        confidence = objectness * classes
        best_confidence = confidence.amax(dim=2, keepdim=True)
        box, mask = (
            (_GEOMETRY_WEIGHT * best_confidence).expand(-1, -1, column_count, -1, -1)
            for column_count in (OBJECTNESS, head.num_masks)
        )
        mask = mask / max(1, head.num_masks) ** 0.5
        weights.append(
            torch.cat([box, best_confidence * (1 - objectness), confidence * (1 - classes), mask], dim=2).flatten(1, 2)
        )
        mask_weight_squares += mask.square().sum()
    # The prototypes get the same total squared weight as the mask coefficients.
    return weights + [
        (mask_weight_squares / prototypes.numel()).sqrt().expand_as(prototypes)
        for prototypes in outputs[len(head.strides) :]
    ]
