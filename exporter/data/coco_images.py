"""The `images` of a COCO JSON file: finding their files, and checking their sizes."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from exporter.data.coco_schema import CocoImage, CocoImageList
from exporter.data.image_size import read_header_size
from exporter.data.images import read_image
from exporter.data.path_resolution import ResolvedPath, list_path_suffixes, parse_path, select_unique_path
from exporter.errors import InputError


def resolve_coco_images(coco: CocoImageList, source: ResolvedPath) -> list[ResolvedPath]:
    """Return the file of each image in `coco`, which was read from `source`."""
    path = source.path
    file_names = [parse_path(image.file_name, str(path)) for image in coco.images]
    if not file_names:
        raise InputError(f"{path}: it lists no images")
    groups = defaultdict(list)
    for file_name in file_names:
        groups[file_name.parent].append(file_name.name)
    directories = {parent: _find_image_directory(source, parent, names) for parent, names in groups.items()}
    if not any(directories.values()):
        searched = ", ".join(map(str, _list_search_directories(path)))
        raise InputError(f"{path}: its image {file_names[0]} is in none of {searched}")
    images, indices = [], dict[Path, int]()
    for index, file_name in enumerate(file_names):
        # read_image reports an image that is missing while others are found.
        directory = directories[file_name.parent] or source.derive_path(path.parent / file_name.parent)
        images.append(directory.derive_path(directory.path / file_name.name))
        if (first_index := indices.setdefault(images[-1].path, index)) != index:
            raise InputError(
                f"{path}: images[{first_index}] ({file_names[first_index]}) and images[{index}] ({file_name}) "
                f"are the same file, {images[-1].path}. Give each image one entry and its own file_name"
            )
    return images


def _list_search_directories(path: Path) -> list[Path]:
    """List the directories beside `path`, and those that COCO's layout uses for annotations/instances_SPLIT.json."""
    split, bases = path.stem.removeprefix("instances_"), (path.parent, path.absolute().parent.parent)
    return [base / directory for base in bases for directory in (split, f"images/{split}", "", "images")]


def _find_image_directory(source: ResolvedPath, parent: Path, names: Sequence[str]) -> ResolvedPath | None:
    """Find the directory `parent` of the files `names`, or else the one with the longest suffix of that path."""
    bases = _list_search_directories(source.path)
    if matches := _select_best_directories([base / parent for base in bases], names):
        return source.derive_path(matches[0])
    for suffix in (*list_path_suffixes(parent), Path()):
        if matches := _select_best_directories([base / suffix for base in bases], names):
            adjacent = [match for match in matches if match.absolute().is_relative_to(source.path.absolute().parent)]
            directory = select_unique_path(adjacent or matches, f"{source.path}: {parent / names[0]}")
            return ResolvedPath(directory, os.path.normpath(parent), is_relocated=True)
    return None


def _select_best_directories(directories: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """Return the directories that hold the most of `names`, and at least one."""
    counts = {
        directory: sum(os.path.isfile(directory / name) for name in names)  # noqa: PTH113 (does not raise)
        for directory in filter(os.path.isdir, directories)
    }
    return [directory for directory, count in counts.items() if 0 < count == max(counts.values())]


def validate_image_size(image: CocoImage, file: Path, context: str) -> None:
    """Raise InputError unless `file`, upright, has the size that `image` declares."""
    header = read_header_size(file)
    if header and header[0] == (image.height, image.width):
        return
    try:
        height, width = read_image(file).shape[:2]
    except InputError:
        return  # the consumer reports an unreadable image, and processes the others
    if (height, width) == (image.height, image.width):
        return
    if (width, height) != (image.height, image.width):
        cause = "The boxes may refer to either size"
    elif header and not header[1]:
        cause = "Either width and height are swapped, or the image was rotated after it was labeled"
    else:
        cause = "That is its size before EXIF rotation, and the boxes may refer to either orientation"
    raise InputError(
        f"{context} declares width={image.width:g}, height={image.height:g}, but {file} has width={width}, "
        f"height={height}. {cause}: write the size and the boxes in pixels of the upright image"
    )
