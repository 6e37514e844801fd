"""The weight of an error in each network output: the derivative of a score, or of a box relative to its size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from exporter.families.anchor_free.head import SIDE_COUNT, AnchorFreeHead

_GEOMETRY_WEIGHT = 1.0
"""The weight of moving a side by the box's own size, relative to the box's confidence."""
_EXTRA_WEIGHT = 0.3
"""The weight of an error of 1 in every mask coefficient, keypoint value or angle logit of a cell."""


def compute_output_importance(head: AnchorFreeHead, outputs: Sequence[Tensor]) -> list[Tensor]:
    if not head.strides:
        return [outputs[0].softmax(dim=1)]
    level_count, box_weights, class_weights, extra_weights = len(head.strides), [], [], []
    for level in range(level_count):
        box_logits, class_logits, *extras = outputs[level : head.logit_tensor_count : level_count]
        scores = class_logits.sigmoid()
        confidence = scores.amax(dim=1, keepdim=True)
        class_weights.append(scores * (1 - scores))
        distances = torch.unflatten(box_logits, 1, (SIDE_COUNT, head.bin_count))
        derivatives = torch.ones_like(distances)
        if head.bin_count > 1:
            probabilities = distances.softmax(dim=2)
            bins = torch.arange(head.bin_count, device=distances.device)[:, None, None]
            distances = (probabilities * bins).sum(dim=2, keepdim=True)
            derivatives = probabilities * (bins - distances).abs()
        sizes = (distances + distances.roll(2, dims=1)).clamp(min=1)
        box_weights.append(_GEOMETRY_WEIGHT * confidence * (derivatives / sizes).flatten(1, 2))
        extra_weight = _EXTRA_WEIGHT * confidence / max(1, head.extra_count) ** 0.5
        extra_weights += [extra_weight.expand_as(values) for values in extras]
    # The prototypes get the same total squared weight as the mask coefficients.
    return (
        box_weights
        + class_weights
        + extra_weights
        + [
            (torch.stack([weight.square().sum() for weight in extra_weights]).sum() / prototypes.numel())
            .sqrt()
            .expand_as(prototypes)
            for prototypes in outputs[head.logit_tensor_count :]
        ]
    )
