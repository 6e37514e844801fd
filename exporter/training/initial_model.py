"""The model that a run starts from."""

from dataclasses import replace

import torch

from exporter.core.letterbox import round_size
from exporter.core.registry import FAMILIES
from exporter.errors import InputError
from exporter.model.checkpoint import Checkpoint, load_checkpoint
from exporter.training.recipe import get_training_recipe
from exporter.training.settings import Settings

DEFAULT_ARCHITECTURE = "yolov5s"


def create_initial_model(settings: Settings, names: tuple[str, ...]) -> tuple[Checkpoint, bool]:
    """Return the network for `names` at the input size of `settings`, and whether it was trained on those classes."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        loaded_model = load_checkpoint(settings.weights) if settings.weights else None
        model = _adapt_head_to_classes(loaded_model, names) if loaded_model else _build_untrained_model(settings, names)
    stride = model.head.max_stride
    size = round_size(max(settings.imgsz or model.imgsz[0], 2 * stride), stride)
    if settings.freeze >= len(model.network.model):
        raise InputError(
            f"--freeze {settings.freeze} leaves nothing to train: there are {len(model.network.model)} blocks"
        )
    return replace(model, imgsz=size), model is loaded_model


def _build_untrained_model(settings: Settings, names: tuple[str, ...]) -> Checkpoint:
    name = settings.cfg or DEFAULT_ARCHITECTURE
    recipes = [recipe for family in FAMILIES if (recipe := family.get_training_recipe())]
    for recipe in recipes:
        if name in recipe.architectures:
            return recipe.architectures[name](settings.width, names)
    choices = ", ".join(architecture for recipe in recipes for architecture in recipe.architectures)
    raise InputError(f"--cfg must be one of {choices}, got {name!r}")


def _adapt_head_to_classes(model: Checkpoint, names: tuple[str, ...]) -> Checkpoint:
    """Replace the classes, keeping the head's other weights, and those of classes with the same name.

    If the class count is unchanged, a class with a new name is treated as renamed and keeps its weights.
    """
    recipe = get_training_recipe(model.head)
    if names == model.names:
        return model
    ids_by_name = {name: index for index, name in enumerate(model.names)}
    if len(names) == len(model.names):
        ids_by_name = {name: index for index, name in enumerate(names)} | ids_by_name
    source_ids = {index: ids_by_name[name] for index, name in enumerate(names) if name in ids_by_name}
    return recipe.replace_classes(model, source_ids, names)
