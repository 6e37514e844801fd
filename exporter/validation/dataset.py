"""The labeled images that several models share, and each model's classes among the dataset's."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from exporter.core.boxes import Ints
from exporter.core.registry import TASKS
from exporter.data.class_names import normalize_name
from exporter.data.dataset import Dataset
from exporter.errors import InputError
from exporter.runtime.detector import Detector
from exporter.system.ownership import hash_file

UNKNOWN_CLASS = -1


def load_shared_dataset(data: Path, split: str, detectors: Sequence[Detector]) -> Dataset:
    """Load `split` with its own classes. A classifier's dataset has those of all `detectors`."""
    first, spec = detectors[0], detectors[0].output_spec
    for detector in detectors:
        if (detector.task, detector.output_spec.keypoint_shape) != (first.task, spec.keypoint_shape):
            raise InputError(
                f"{first.model} ({first.task}) and {detector.model} ({detector.task}) differ in their task or their "
                "keypoints, so they cannot be compared"
            )
    names = () if spec.has_boxes else tuple(dict.fromkeys(name for detector in detectors for name in detector.names))
    dataset = TASKS[first.task].load_dataset(data, split, names, spec)
    if not any(len(sample.labels) for sample in dataset.samples):
        raise InputError(f"{data}: the {split} split has no labels")
    return dataset


def map_classes(model: object, names: Sequence[str], dataset_names: Sequence[str]) -> tuple[Ints, list[str]]:
    """Return the dataset's id for each of a model's classes, or `UNKNOWN_CLASS`, and notes.

    Classes are matched by name. With equal class counts, one that is left over on both sides counts as renamed.
    """
    if not names or tuple(names) == tuple(dataset_names):
        return np.arange(len(dataset_names)), []
    exact_ids = {name: class_id for class_id, name in enumerate(dataset_names)}
    ids = {normalize_name(name): class_id for name, class_id in exact_ids.items()}
    class_ids = np.array([exact_ids.get(name, ids.get(normalize_name(name), UNKNOWN_CLASS)) for name in names])
    notes = []
    if len(names) == len(dataset_names):
        renamed = np.setdiff1d(np.flatnonzero(class_ids == UNKNOWN_CLASS), class_ids)
        class_ids[renamed] = renamed
        if len(renamed):
            example = f"{names[renamed[0]]!r} for {dataset_names[renamed[0]]!r}"
            notes.append(f"{model} has other names for {len(renamed)} classes, such as {example}: matched by id")
    if (class_ids == UNKNOWN_CLASS).all():
        raise InputError(
            f"{model} has none of the dataset's classes: {list(names)[:10]} and {list(dataset_names)[:10]}"
        )
    if unknown_count := int((class_ids == UNKNOWN_CLASS).sum()):
        notes.append(f"{model} has {unknown_count} classes that the dataset lacks; their detections are ignored")
    if len(missing := np.setdiff1d(np.arange(len(dataset_names)), class_ids)):
        notes.append(f"{model} lacks {len(missing)} of the dataset's classes, such as {dataset_names[missing[0]]!r}")
    return class_ids, notes


def hash_dataset(dataset: Dataset) -> str:
    """Hash the images' contents and their labels by class name. File locations and class ids do not count."""
    digest = hashlib.sha256()
    for sample in dataset.samples:
        try:
            digest.update(hash_file(sample.image).encode())
        except OSError:  # reported when the image is read
            continue
        for labels in (sample.labels, sample.crowds):
            digest.update(ascii(sorted((dataset.names[int(row[0])], row[1:]) for row in labels.tolist())).encode())
        for keypoints in sample.keypoints:
            digest.update(keypoints.points.tobytes() + keypoints.sigmas.tobytes())
        for outline in sample.outlines:
            digest.update(ascii([part.tolist() for part in outline] if isinstance(outline, list) else outline).encode())
    return digest.hexdigest()
