"""Finding and reading image files."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import cv2

from exporter.core.boxes import Image
from exporter.data.globbing import expand_pattern, list_directory
from exporter.data.image_decoding import decode_image
from exporter.data.text import read_list_file
from exporter.data.tiff import count_tiff_pages
from exporter.errors import InputError

SUFFIXES = {".avif", ".bmp", ".jfif", ".jp2", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
}
_OTHER_MEDIA_SUFFIXES = {".dng", ".heic", ".heif", *VIDEO_SUFFIXES}

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class SourceListing:
    images: list[Path]
    """Includes videos, if they were requested."""
    unsupported: list[Path]
    """Matched media files whose format is not supported."""
    skipped: list[Path] = field(default_factory=list)
    """Every other file that a source matched, and the subdirectories of a directory, which are not searched."""

    def count_unread_pages(self) -> dict[Path, int]:
        """Return the number of pages or animation frames after the first, for each image that has any."""
        return {path: count - 1 for path in self.images if (count := _count_pages(path)) > 1}


def find_images(sources: PathLike | Iterable[PathLike], *, videos: bool = False) -> SourceListing:
    """Expand files, directories, glob patterns and .txt lists of those, in the order given.

    Each directory or pattern is sorted by name. Raises InputError for a source that yields no supported file.
    """
    suffixes, description = (SUFFIXES | VIDEO_SUFFIXES, "images or videos") if videos else (SUFFIXES, "images")
    images, other_paths = [], []
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        paths = _expand_source(os.fspath(source))
        matches = [path for path in paths if path.suffix.lower() in suffixes and not os.path.isdir(path)]  # noqa: PTH112
        if matches:
            images += matches
            other_paths += paths
        elif not paths and Path(source).is_file():
            raise InputError(f"{source}: the list is empty")
        elif Path(source).is_dir() and not any(path.suffix.lower() in _OTHER_MEDIA_SUFFIXES for path in paths):
            pattern = Path(source, "**", "*")
            raise InputError(f"{source} holds no {description}. To search its subdirectories, use '{pattern}'")
        else:
            raise InputError(f"{source}: only {description} are supported ({', '.join(sorted(suffixes))})")
    if not images:
        raise InputError("sources is empty: expected at least one file, directory or pattern")
    used_paths = {*images, *(path.parent for path in images)}
    other_paths = [path for path in dict.fromkeys(other_paths) if path not in used_paths]
    return SourceListing(
        list(dict.fromkeys(images)),
        [path for path in other_paths if path.suffix.lower() in _OTHER_MEDIA_SUFFIXES],
        [path for path in other_paths if path.suffix.lower() not in _OTHER_MEDIA_SUFFIXES],
    )


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _expand_source(source: str) -> list[Path]:
    if "://" in source:
        raise InputError("the source is a URL, and only local files are read")
    if source.lower().endswith(".txt") and os.path.isfile(source):  # noqa: PTH113
        return list(_expand_list_file(Path(source)))
    if (paths := _expand_path(source)) is None:
        raise InputError(f"{source}: no such file or directory, and no file matches it as a pattern")
    return paths


def _expand_path(source: str) -> list[Path] | None:
    """Return a directory's entries, a file itself or the files that match a pattern; None if there is no match."""
    path = Path(source)
    try:
        if path.is_dir():
            return list_directory(path)
        if path.exists():
            return [path]
        return [match for match in expand_pattern(source) if not match.is_dir()] or None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from error


def _expand_list_file(list_file: Path) -> Iterator[Path]:
    """Expand each line relative to the list's directory or, failing that, to the working directory."""
    for line, context in read_list_file(list_file):
        if line.startswith("#") and not os.path.lexists(list_file.parent / line):
            continue
        if "://" in line:
            raise InputError(f"{context}: expected a local path, got a URL")
        entry = os.path.expanduser(line.strip('"').replace("\\", "/"))  # noqa: PTH111
        path = list_file.parent / entry
        if paths := _expand_path(str(path)) or _expand_path(entry):
            yield from paths
        elif path.suffix.lower() in SUFFIXES | VIDEO_SUFFIXES:
            yield path  # reading it reports the missing file, and the other entries are still processed
        else:
            raise InputError(f"{context}: expected the path of an image, got {line[:80]!r}")


def _count_pages(path: Path) -> int:
    """Return 0 for an unreadable file, which `read_image` reports."""
    if path.suffix.lower() not in (".avif", ".png", ".tif", ".tiff", ".webp"):
        return 1
    try:
        with path.open("rb") as file:
            return count_tiff_pages(file) or cv2.imcount(os.fsencode(path))  # type: ignore[arg-type]
    except (OSError, cv2.error):
        return 0


def read_image(path: PathLike) -> Image:
    """Read an image file as upright 8-bit BGR. Raises InputError if it cannot be read or decoded."""
    return decode_image(read_file(path), path)


def read_file(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
