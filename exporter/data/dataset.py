"""Loading labeled images from a data.yaml with directories, list files or COCO JSON."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from exporter.core.boxes import Floats
from exporter.core.keypoints import get_default_sigmas
from exporter.data.class_names import (
    MAX_CLASSES,
    SINGLE_CLASS_NAME,
    parse_class_names,
    should_merge_classes,
    validate_class_order,
)
from exporter.data.coco import convert_coco
from exporter.data.coco_images import resolve_coco_images
from exporter.data.coco_schema import CocoFile, read_coco
from exporter.data.images import PathLike
from exporter.data.keypoints import PolygonCheck
from exporter.data.label_format import resolve_label_format
from exporter.data.labels import LabelFormat, Sample, find_label_file, list_label_paths, read_objects, to_sample
from exporter.data.path_resolution import ResolvedPath
from exporter.data.splits import resolve_split
from exporter.data.yaml_file import read_yaml
from exporter.errors import InputError


@dataclass(frozen=True)
class CocoIds:
    """The ids that a dataset's COCO JSON files give its images and its class names."""

    images: dict[Path, int | str] = field(default_factory=dict)
    categories: dict[str, int] = field(default_factory=dict)

    def add_file(self, coco: CocoFile, image_files: Sequence[Path]) -> None:
        self.images.update(zip(image_files, (image.id for image in coco.images), strict=True))
        self.categories.update((category.name, category.id) for category in coco.categories)


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    names: tuple[str, ...]
    notes: list[str] = field(default_factory=list)
    """Messages about relocated paths, skipped images, missing labels and class matching."""
    coco_ids: CocoIds = field(default_factory=CocoIds)

    def merge_classes(self) -> "Dataset":
        """Return a copy in which every label has the one class of upstream's --single-cls."""

        def clear_classes(labels: Floats) -> Floats:
            return np.hstack([np.zeros_like(labels[:, :1]), labels[:, 1:]])

        samples = [
            replace(sample, labels=clear_classes(sample.labels), crowds=clear_classes(sample.crowds))
            for sample in self.samples
        ]
        return replace(
            self, samples=samples, names=(SINGLE_CLASS_NAME,), notes=[*self.notes, "All classes count as one"]
        )

    def compute_fingerprint(self) -> str:
        """Hash the class names, file names and labels. The dataset's location does not affect the result."""
        digest = hashlib.sha256(ascii(self.names).encode())
        for sample in self.samples:
            digest.update(ascii(sample.image.name).encode() + sample.labels.tobytes())
        return digest.hexdigest()


def load_dataset(
    data: PathLike,
    split: str,
    *,
    names: Sequence[str] | None = None,
    outlines: bool = False,
    keypoint_shape: tuple[int, int] | None = None,
    quadrilaterals: bool = False,
) -> Dataset:
    """Read the `train`, `val` or `test` split of a data.yaml, or a whole COCO JSON file.

    `names` are a model's classes, which the labels must match. With `outlines`, the objects' masks are kept. With
    a model's `keypoint_shape`, their keypoints are. With `quadrilaterals`, every text row must be an oriented box.
    """
    data, coco_ids = Path(data), CocoIds()
    if data.suffix.lower() == ".json":
        source = ResolvedPath(data, str(data), is_relocated=False)
        coco = read_coco(data, CocoFile)
        images = resolve_coco_images(coco, source)
        sigmas = get_default_sigmas(keypoint_shape[0]) if keypoint_shape else None
        notes = _describe_relocated_images(split, source, images)
        paths = [image.path for image in images]
        coco_ids.add_file(coco, paths)
        return Dataset(*convert_coco(coco, data, paths, names, outlines, sigmas), notes, coco_ids)
    config = read_yaml(data)
    declared_names = parse_class_names(config, data)
    label_format = resolve_label_format(config, data, keypoint_shape, quadrilaterals)
    sigmas = label_format.sigmas if label_format else None
    class_names = tuple(names) if names else declared_names
    merges_classes = should_merge_classes(names, declared_names or ())
    samples, notes = [], []
    for entry in resolve_split(data, config, split):
        if entry.source.is_relocated:
            notes.append(f"{split}: {entry.text} does not exist; using {entry.source.path}")
        notes += _describe_relocated_images(split, entry.source, entry.images)
        if skipped := entry.skipped:
            notes.append(f"{split}: skipped {len(skipped)} unlabeled images of other formats, such as {skipped[0]}")
        paths = [image.path for image in entry.images]
        if entry.coco is not None:
            coco_ids.add_file(entry.coco, paths)
            entry_samples, class_names = convert_coco(
                entry.coco, entry.source.path, paths, class_names, outlines, sigmas
            )
        elif class_names is None:
            raise InputError(f"{data}: `names:` must list the classes")
        else:
            class_count = len(declared_names or range(MAX_CLASSES)) if merges_classes else len(class_names)
            entry_samples, background_count = _read_text_labels(
                paths, class_count, label_format, merges_classes, outlines or sigmas is not None
            )
            if background_count:
                notes.append(f"{split}: {background_count} images have no label file, and count as background")
        samples += entry_samples
    if merges_classes:
        notes.append(f"{split}: the model was trained with --single-cls, so all labels count as its one class")
    elif names and declared_names and declared_names != class_names:
        validate_class_order(data, declared_names, names)
        notes.append(f"{data} names its classes differently from the model; they are matched by id")
    return Dataset(samples, class_names or (), notes, coco_ids)


def _describe_relocated_images(split: str, source: ResolvedPath, images: Sequence[ResolvedPath]) -> list[str]:
    """Return a note on the first image that was relocated independently of `source`, if there is one."""
    for image in images:
        if image.is_relocated and image != source.derive_path(image.path):
            return [f"{split}: {image.origin} does not exist; using {image.path}"]
    return []


def _read_text_labels(
    images: Sequence[Path], class_count: int, label_format: LabelFormat | None, merges_classes: bool, keeps_shapes: bool
) -> tuple[list[Sample], int]:
    """Return the samples, and the number of images that have no label file."""
    files = {image: find_label_file(image) for image in dict.fromkeys(images)}
    if not any(files.values()):
        searched = " and ".join(map(str, list_label_paths(images[0])))
        raise InputError(f"none of {len(images)} images has a label file. For {images[0].name}, looked for {searched}")
    samples, polygon_check = {}, PolygonCheck()
    for image, file in files.items():
        objects = read_objects(file, class_count, label_format or LabelFormat()) if file else {}
        if file and label_format is None:
            polygon_check.add_polygons(file, (outline[0] for outline in objects.values() if isinstance(outline, list)))
        if merges_classes:
            objects = {(0, *box[1:]): outline for box, outline in objects.items()}
        samples[image] = to_sample(image, objects if keeps_shapes else dict.fromkeys(objects))
    polygon_check.validate_rows()
    # Samples compare by identity, so a repeated image gets its own Sample, which shares the label arrays.
    return [replace(samples[image]) for image in images], sum(files[image] is None for image in images)
