"""A dataset's class names, and how they correspond to a model's."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from exporter.errors import InputError

MAX_CLASSES = 100_000
SINGLE_CLASS_NAME = "item"
"""The name of the class into which upstream's --single-cls merges a dataset's classes."""


def parse_class_names(config: dict[str, Any], data: Path) -> tuple[str, ...] | None:
    """Return the names that a data.yaml declares with `names:` or `nc:`, if it has either."""
    names, class_count = config.get("names"), config.get("nc")
    if class_count is not None and not (
        isinstance(class_count, str) and class_count.isdecimal() and float(class_count) <= MAX_CLASSES
    ):
        value_suffix = f", not {class_count[:20]!r}" if isinstance(class_count, str) else ""
        raise InputError(f"{data}: `nc:` must be the number of classes, at most {MAX_CLASSES:,}{value_suffix}")
    if names is None:
        return None if class_count is None else tuple(map(str, range(int(float(class_count)))))
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise InputError(f"{data}: `names:` must be numbered from 0 to {len(names) - 1}, with no gaps")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{data}: `names:` must list the classes, such as [cat, dog]")
    if len(names) > MAX_CLASSES:
        raise InputError(f"{data}: `names:` has {len(names):,} classes, and the limit is {MAX_CLASSES:,}")
    if class_count is not None and float(class_count) != len(names):
        raise InputError(f"{data}: `nc:` is {class_count}, but {len(names)} classes are named")
    return tuple(names)


def should_merge_classes(model_names: Sequence[str] | None, dataset_names: Collection[str]) -> bool:
    """Return whether the model was trained with upstream's --single-cls on classes such as `dataset_names`."""
    return tuple(model_names or ()) == (SINGLE_CLASS_NAME,) and SINGLE_CLASS_NAME not in dataset_names


def validate_class_order(data: Path, dataset_names: Sequence[str], model_names: Sequence[str]) -> None:
    """Raise InputError if a class has another id in the model. A renamed class is accepted."""
    normalized_names = list(map(normalize_name, model_names))
    model_ids = {name: class_id for class_id, name in enumerate(normalized_names)}
    for class_id, name in enumerate(dataset_names):
        key = normalize_name(name)
        if key in model_ids and normalized_names[class_id : class_id + 1] != [key]:
            raise InputError(f"{data}: {name!r} is class {class_id} there, but class {model_ids[key]} in the model")


def normalize_name(name: str) -> str:
    return name.casefold().replace("_", " ").replace("-", " ").strip()
