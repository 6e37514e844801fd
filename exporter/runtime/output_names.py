"""The relative path of each source's annotated image or video, and of its label file."""

import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from exporter.data.images import is_video

_KEPT_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_CASE_INSENSITIVE = sys.platform in ("darwin", "win32")


def make_image_names(sources: Sequence[Path]) -> list[Path]:
    def rename_source(path: Path) -> Path:
        if is_video(path):
            return path.with_suffix(".mp4")
        return path if path.suffix.lower() in _KEPT_SUFFIXES else path.with_suffix(".jpg")

    return _make_unique_names(_strip_common_directory(sources), rename_source)


def make_label_names(sources: Sequence[Path]) -> list[Path]:
    """Return each source's label path. For a video, it is the template for `add_frame_number`.

    A video avoids the labels of images: beside a_1.jpg, a.mp4 gives a.mp4_1.txt.
    """
    paths = _strip_common_directory(sources)
    numbered = (strip_frame_number(path.with_suffix(".txt")) for path in paths)
    reserved_keys = {get_path_key(template) for template in numbered if template}

    def is_reserved(path: Path, name: Path) -> bool:
        return is_video(path) and get_path_key(name) in reserved_keys

    def rename_source(path: Path) -> Path:
        name = path.with_suffix(".txt")
        return path.with_name(f"{path.name}.txt") if is_reserved(path, name) else name

    return _make_unique_names(paths, rename_source, is_reserved)


def add_frame_number(template: Path, frame_index: int) -> Path:
    """Return the label path of a frame. File names count frames from 1, as upstream's do."""
    return template.with_name(f"{template.stem}_{frame_index + 1}.txt")


def strip_frame_number(path: Path) -> Path | None:
    """Return the template for which `add_frame_number` can give `path`, if there is one."""
    match = re.fullmatch(r"(.+)_[1-9][0-9]*\.txt", path.name, re.DOTALL)
    return path.with_name(f"{match[1]}.txt") if match else None


def _strip_common_directory(sources: Sequence[Path]) -> list[Path]:
    parts = [Path(os.path.abspath(path)).parts for path in sources]  # noqa: PTH100 (resolving would follow links)
    common_count = max(1, len(os.path.commonprefix([path_parts[:-1] for path_parts in parts])))  # noqa: RUF071
    return [Path(*path_parts[common_count:]) for path_parts in parts]


def get_path_key(path: Path) -> str:
    """Return a key that is equal for paths that the file system does not distinguish."""
    return str(path).casefold() if _CASE_INSENSITIVE else str(path)


def _make_unique_names(
    paths: Sequence[Path],
    rename_source: Callable[[Path], Path],
    is_reserved: Callable[[Path, Path], bool] = lambda path, name: False,
) -> list[Path]:
    """Rename `paths`, and resolve collisions by keeping suffixes: a.jpg and a.png give a.jpg.txt and a.png.txt."""
    names = [rename_source(path) for path in paths]
    while True:
        counts = Counter(map(get_path_key, names))
        extended = [
            name if counts[get_path_key(name)] == 1 or name == path else path.with_name(path.name + name.suffix)
            for path, name in zip(paths, names, strict=True)
        ]
        if extended == names:
            break
        names = extended
    used_keys = set(counts)
    for index in sorted(range(len(names)), key=lambda index: names[index] == paths[index]):
        path, name = paths[index], names[index]
        if counts[get_path_key(name)] > 1 or is_reserved(path, name):  # such as a.jfif beside a.jpg and a.jfif.jpg
            counts[get_path_key(name)] -= 1
            candidates = (name.with_stem(f"{name.stem}-{number}") for number in itertools.count(2))
            names[index] = next(
                candidate
                for candidate in candidates
                if get_path_key(candidate) not in used_keys and not is_reserved(path, candidate)
            )
            used_keys.add(get_path_key(names[index]))
    return names
