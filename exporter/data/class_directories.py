"""Loading a classification dataset, which has one directory of images per class."""

from collections.abc import Sequence
from pathlib import Path

from exporter.data.dataset import Dataset
from exporter.data.globbing import list_directory
from exporter.data.image_listing import list_images
from exporter.data.labels import Sample, to_labels
from exporter.errors import InputError


def load_class_directories(data: Path, split: str, names: Sequence[str]) -> Dataset:
    """Load `split` from `data`, which contains the splits or is one. Each image gets one full-image label."""
    if not data.is_dir():
        raise InputError(f"{data}: classification data must be a directory with images in {split}/CLASS/")
    split_names = ("val", "valid", "test") if split == "val" else (split,)
    root = next((data / name for name in split_names if (data / name).is_dir()), data)
    directories = [path for path in list_directory(root) if path.is_dir() and not path.name.startswith("__MACOSX")]
    class_ids = {name: class_id for class_id, name in reversed(list(enumerate(names)))}
    if unknown_directories := [path for path in directories if path.name not in class_ids]:
        raise InputError(f"{unknown_directories[0]} is not named after one of the model's classes, {list(names)[:100]}")
    samples = [
        Sample(image, to_labels([(class_ids[directory.name], 0, 0, 1, 1)]))
        for directory in directories
        for image in list_images(directory, is_labeled=lambda path: bool(path.suffix))[0]
    ]
    if not samples:
        raise InputError(f"{root} has no class directories with images")
    notes = [f"{split}: using {root}"] if root.name != split and root != data else []
    return Dataset(samples, tuple(names), notes)
