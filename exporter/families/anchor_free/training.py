"""The recipe for fine-tuning an anchor-free model: its defaults, class replacement and the loss of both branches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from exporter.core.hyperparameters import Hyperparameters, LossSettings
from exporter.core.letterbox import DEFAULT_SIZE
from exporter.families.anchor_free.assignment import ONE_TO_ONE, get_assignment_rule
from exporter.families.anchor_free.head import LOSS_GAINS, AnchorFreeHead, get_anchor_free_head
from exporter.families.anchor_free.loss import compute_branch_loss
from exporter.families.anchor_free.torch_decode import concatenate_levels
from exporter.model.trained import Checkpoint
from exporter.training.recipe import ModelFactory
from exporter.training.schedule import NOMINAL_BATCH_SIZE
from exporter.training.settings import Settings

_MAX_ADAMW_UPDATES = 10_000
"""AdamW converges faster in a short run, and SGD generalizes better in a long one."""
_CLOSE_MOSAIC_EPOCHS = 10
_PRIOR_OBJECT_COUNT = 5
"""A new class starts with the score that gives this many objects of all classes per level, at the default size."""
_FIRST_ORDINARY_WEIGHT, _LAST_ORDINARY_WEIGHT = 0.8, 0.1
"""Of the ordinary branch's loss, where a one-to-one branch has the rest."""


class AnchorFreeRecipe:
    architectures: Mapping[str, ModelFactory] = MappingProxyType({})
    loss_names = ("box_loss", "cls_loss", "dfl_loss")

    def check_head(self, head: AnchorFreeHead) -> None:
        """Every detector can be trained."""

    def apply_defaults(self, settings: Settings, class_count: int, image_count: int) -> Settings:
        update_count = settings.epochs * image_count / max(settings.batch_size, NOMINAL_BATCH_SIZE)
        optimizer = settings.optimizer or ("AdamW" if update_count <= _MAX_ADAMW_UPDATES else "SGD")
        defaults = LOSS_GAINS | {"close_mosaic": _CLOSE_MOSAIC_EPOCHS}
        if optimizer != "SGD":
            defaults |= {"lr0": 0.01 / (4 + class_count), "momentum": 0.9, "warmup_bias_lr": 0}
        return replace(settings, optimizer=optimizer, hyp=settings.hyp.apply_defaults(defaults))

    def get_loss_settings(self, hyp: Hyperparameters, head: AnchorFreeHead, imgsz: int) -> LossSettings:
        return hyp.to_loss_settings()

    def replace_classes(self, model: Checkpoint, source_ids: dict[int, int], names: tuple[str, ...]) -> Checkpoint:
        """Replace only the last convolution of each class branch, so that the layers before it stay trained."""
        layer: Any = model.network.model[-1]
        for branch in filter(None, (layer.cv3, layer.one2one_cv3)):
            for level, stride in zip(branch, model.head.strides, strict=True):
                trained_conv, conv = level[-1], nn.Conv2d(level[-1].in_channels, len(names), 1)
                assert conv.bias is not None
                with torch.no_grad():
                    conv.bias.fill_(math.log(_PRIOR_OBJECT_COUNT / len(names) / (DEFAULT_SIZE / stride) ** 2))
                    for parameter, trained_parameter in zip(conv.parameters(), trained_conv.parameters(), strict=False):
                        parameter[list(source_ids)] = trained_parameter[list(source_ids.values())]
                level[-1] = conv
        return replace(model, head=replace(get_anchor_free_head(model.head), num_classes=len(names)), names=names)

    def fit_head(self, head: AnchorFreeHead, label_sizes: Tensor, anchor_t: float, seed: int) -> None:
        """There are no anchors to fit."""

    def compute_loss(self, outputs: Sequence[Tensor], labels: Tensor, model: Checkpoint, run_fraction: float) -> Tensor:
        head = get_anchor_free_head(model.head)
        size = outputs[0].shape[2] * head.strides[0], outputs[0].shape[3] * head.strides[0]
        box_logits, class_logits, *one_to_one = (logits.float() for logits in concatenate_levels(outputs, head))
        terms, _ = compute_branch_loss(
            box_logits, class_logits, labels, head, size, get_assignment_rule(head), model.loss
        )
        if not one_to_one:
            return terms
        box_logits, class_logits = one_to_one
        one_to_one_terms, _ = compute_branch_loss(box_logits, class_logits, labels, head, size, ONE_TO_ONE, model.loss)
        weight = _FIRST_ORDINARY_WEIGHT + run_fraction * (_LAST_ORDINARY_WEIGHT - _FIRST_ORDINARY_WEIGHT)
        return torch.lerp(one_to_one_terms, terms, weight)
