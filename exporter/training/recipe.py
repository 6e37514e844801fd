"""The part of training that depends on the model family."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from exporter.core.head import Head
from exporter.core.hyperparameters import Hyperparameters, LossSettings
from exporter.errors import InputError
from exporter.model.trained import Checkpoint
from exporter.training.settings import Settings

ModelFactory = Callable[[float | None, tuple[str, ...]], Checkpoint]
"""Returns an untrained model, given a replacement for the architecture's width multiplier and the class names."""


class TrainingRecipe(Protocol):
    architectures: Mapping[str, ModelFactory]
    """By the names that `--cfg` takes."""
    loss_names: tuple[str, str, str]
    """The fields of `Epoch` that take the terms of `compute_loss`."""

    def check_head(self, head: Any) -> None:
        """Raise `InputError` if a model of this family with `head` cannot be trained."""

    def apply_defaults(self, settings: Settings, class_count: int, image_count: int) -> Settings:
        """Fill in the optimizer and the hyperparameters that were not given."""

    def get_loss_settings(self, hyp: Hyperparameters, head: Any, imgsz: int) -> LossSettings: ...

    def replace_classes(self, model: Checkpoint, source_ids: dict[int, int], names: tuple[str, ...]) -> Checkpoint:
        """Give `model` a head for `names`. `source_ids` maps a new class id to the old one whose weights it keeps."""

    def fit_head(self, head: Any, label_sizes: Tensor, anchor_t: float, seed: int) -> tuple[Head, str] | None:
        """Adapt `head` to the labels' sizes in input pixels. Return the head to train and a summary, or None."""

    def compute_loss(self, outputs: Sequence[Tensor], labels: Tensor, model: Checkpoint, run_fraction: float) -> Tensor:
        """Return the terms of the loss per image. `run_fraction` goes from 0 in the first epoch to 1 in the last."""


def get_training_recipe(head: Head) -> TrainingRecipe:
    """Return the recipe of `head`'s family. Raises `InputError` if a model with `head` cannot be trained."""
    if not head.output_spec.has_only_boxes:
        raise InputError(f"only detectors can be trained, but the task of --weights is {head.task}")
    if recipe := head.family.get_training_recipe():
        recipe.check_head(head)
        return recipe
    raise InputError(f"--weights is a {head.family_name} model, and that family cannot be trained")
