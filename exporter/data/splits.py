"""Resolving a split of a data.yaml to image paths."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exporter.data.coco_images import resolve_coco_images
from exporter.data.coco_schema import CocoFile, CocoImageList, read_coco
from exporter.data.image_listing import list_images
from exporter.data.images import SUFFIXES
from exporter.data.labels import find_label_file
from exporter.data.path_resolution import ResolvedPath, parse_path, resolve_entry, resolve_list_line
from exporter.data.text import read_list_file
from exporter.errors import InputError

_MAX_IMAGES, _MAX_ENTRIES = 3_000_000, 1000
_ROBOFLOW_COCO = "_annotations.coco.json"


@dataclass(frozen=True)
class SplitEntry:
    """One directory, list file or COCO JSON file of a split."""

    text: str
    source: ResolvedPath
    images: list[ResolvedPath]
    skipped: list[Path]
    """Images without a label file whose suffix is not in `SUFFIXES`."""
    coco: CocoFile | None
    """The content of a COCO JSON file, unless only its images were requested."""


def resolve_split(data: Path, config: dict[str, Any], split: str) -> list[SplitEntry]:
    """Resolve `split` of the data.yaml at `data`, whose content is `config`.

    Raises InputError if a path is not found, or if a relocated path resolves to another path's image.
    """
    entries, image_count = [], 0
    for text in _get_entry_texts(data, config, split):
        entries.append(_resolve_entry(data, config, split, text))
        if (image_count := image_count + len(entries[-1].images)) > _MAX_IMAGES:
            raise InputError(f"{data}: `{split}:` has more than {_MAX_IMAGES:,} images, the limit for one split")
    relocated: dict[Path, tuple[SplitEntry, ResolvedPath]] = {}
    for entry in entries:
        for image in entry.images:
            if image.is_relocated:
                _check_same_origin(data, *relocated.setdefault(image.path.resolve(), (entry, image)), image, split)
    for other_split in ("train", "val", "test"):
        if relocated and other_split != split:
            for image in _iterate_available_images(data, config, other_split):
                if match := relocated.get(image.path.resolve()):
                    _check_same_origin(data, *match, image, other_split)
    return entries


def _check_same_origin(
    data: Path, entry: SplitEntry, image: ResolvedPath, other: ResolvedPath, other_split: str
) -> None:
    if image.origin != other.origin:
        raise InputError(
            f"{entry.source.path}: {image.origin} does not exist, and its closest match, {image.path}, is the "
            f"{other_split} split's {other.origin}. Correct the path there or in {data}"
        )


def _iterate_available_images(data: Path, config: dict[str, Any], split: str) -> Iterator[ResolvedPath]:
    """Yield the images of a split that is not being loaded, and so may be missing or incomplete."""
    try:
        texts = _get_entry_texts(data, config, split)
    except InputError:
        return
    for text in texts:
        try:
            yield from _resolve_entry(data, config, split, text, images_only=True).images
        except InputError:
            continue


def _get_entry_texts(data: Path, config: dict[str, Any], split: str) -> list[str]:
    value = config.get(split, config.get("valid") if split == "val" else None)
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) and text not in ("", "~", "null") for text in texts):
        raise InputError(f"{data}: `{split}:` must name a directory of images, a list file or a COCO JSON file")
    if len(texts) > _MAX_ENTRIES:
        raise InputError(f"{data}: `{split}:` has {len(texts):,} entries, and the limit is {_MAX_ENTRIES:,}")
    return texts


def _resolve_entry(data: Path, config: dict[str, Any], split: str, text: str, images_only: bool = False) -> SplitEntry:
    """Resolve one entry. With `images_only`, skip the missing files of a list and the annotations of a COCO file."""
    if not isinstance(root := config.get("path", ""), str):
        raise InputError(f"{data}: `path:` must name one directory")
    source = resolve_entry(text, root, data.parent, f"{data}, {split}")
    try:
        if source.path.is_dir() and (source.path / _ROBOFLOW_COCO).is_file():
            source = source.derive_path(source.path / _ROBOFLOW_COCO)
    except OSError as error:
        raise InputError(f"{source.path}: {error.strerror}") from error
    skipped: list[Path] = []
    coco = None
    if source.path.suffix.lower() == ".json":
        coco = None if images_only else read_coco(source.path, CocoFile)
        images = resolve_coco_images(coco or read_coco(source.path, CocoImageList), source)
    elif source.path.is_dir():
        paths, skipped = list_images(source.path, lambda path: find_label_file(path) is not None)
        images = list(map(source.derive_path, paths))
    elif source.path.suffix.lower() in SUFFIXES:
        images = [source]
    else:
        images = list(_resolve_list_file(source, parse_path(root, str(data)), data.parent, images_only))
    if not images:
        raise InputError(f"{source.path} holds no images")
    return SplitEntry(text, source, images, skipped, coco)


def _resolve_list_file(
    list_file: ResolvedPath, root: Path, directory: Path, skip_missing: bool
) -> Iterator[ResolvedPath]:
    for line, context in read_list_file(list_file.path):
        try:
            yield resolve_list_line(line, list_file, root, directory, context)
        except InputError:
            if not skip_missing:
                raise
