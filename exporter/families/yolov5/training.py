"""YOLOv5's training recipe: model creation, class replacement, anchor fitting and the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from exporter.core.head import Head
from exporter.core.hyperparameters import Hyperparameters, LossSettings
from exporter.core.letterbox import DEFAULT_SIZE
from exporter.errors import InputError
from exporter.families.yolov5.architectures import ARCHITECTURES, create_detect_layer
from exporter.families.yolov5.autoanchor import check_anchors
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head, get_yolov5_head
from exporter.model.trained import Checkpoint
from exporter.training.loss import by_slot, compute_loss
from exporter.training.recipe import ModelFactory
from exporter.training.settings import Settings


def _create_model(architecture: str, width: float | None, names: tuple[str, ...]) -> Checkpoint:
    scaled_architecture = replace(ARCHITECTURES[architecture], width=width or ARCHITECTURES[architecture].width)
    head = scaled_architecture.create_head(len(names))
    return Checkpoint(scaled_architecture.create_network(head), head, names, (DEFAULT_SIZE, DEFAULT_SIZE), "model")


class Yolov5Recipe:
    architectures: Mapping[str, ModelFactory] = MappingProxyType(
        {name: partial(_create_model, name) for name in ARCHITECTURES}
    )
    loss_names = ("box_loss", "obj_loss", "cls_loss")

    def check_head(self, head: Yolov5Head) -> None:
        if head.is_yolov7:
            raise InputError("--weights is a YOLOv7 model, which can be exported, run and gated, but not trained")

    def apply_defaults(self, settings: Settings, class_count: int, image_count: int) -> Settings:
        return replace(settings, optimizer=settings.optimizer or "SGD", hyp=settings.hyp.apply_defaults({}))

    def get_loss_settings(self, hyp: Hyperparameters, head: Yolov5Head, imgsz: int) -> LossSettings:
        return hyp.scale_gains(len(head.strides), head.num_classes, imgsz)

    def replace_classes(self, model: Checkpoint, source_ids: dict[int, int], names: tuple[str, ...]) -> Checkpoint:
        """Keep the weights for boxes and objectness too."""
        first_class = OBJECTNESS + 1
        target_columns, source_columns = (
            [*range(first_class), *(first_class + class_id for class_id in class_ids)]
            for class_ids in (source_ids.keys(), source_ids.values())
        )
        head, old_layer = replace(get_yolov5_head(model.head), num_classes=len(names)), model.network.model[-1]
        convs: Any = old_layer.m
        new_layer = create_detect_layer([conv.in_channels for conv in convs], head)
        with torch.no_grad():
            for name, parameter in new_layer.named_parameters():
                if (trained_parameter := old_layer.state_dict().get(name)) is not None:
                    target, source = (
                        torch.unflatten(tensor, 0, (head.num_anchors, -1)) for tensor in (parameter, trained_parameter)
                    )
                    target[:, target_columns] = source[:, source_columns]
        model.network.model[-1] = new_layer
        return replace(model, head=head, names=names)

    def fit_head(self, head: Yolov5Head, label_sizes: Tensor, anchor_t: float, seed: int) -> tuple[Head, str]:
        return check_anchors(head, label_sizes, anchor_t, seed)

    def compute_loss(self, outputs: Sequence[Tensor], labels: Tensor, model: Checkpoint, run_fraction: float) -> Tensor:
        head = get_yolov5_head(model.head)
        loss = compute_loss(by_slot(outputs, head), labels, head, model.loss)
        return torch.stack([loss.box, loss.objectness, loss.classes])
