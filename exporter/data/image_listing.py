"""Listing the images under a dataset's directory, so that none is dropped silently."""

import stat
from collections.abc import Callable
from pathlib import Path

from exporter.data.globbing import list_directory, walk_directories
from exporter.data.images import SUFFIXES, read_image
from exporter.errors import InputError

_OTHER_IMAGE_SUFFIXES = {
    *(".apng", ".arw", ".cr2", ".cr3", ".dcm", ".dib", ".dng", ".exr", ".gif", ".hdr", ".heic", ".heif", ".hif"),
    *(".ico", ".j2k", ".jpe", ".jxl", ".nef", ".orf", ".pam", ".pbm", ".pcx", ".pfm", ".pnm", ".psd", ".qoi"),
    *(".raf", ".ras", ".raw", ".rw2", ".svg", ".tga", ""),
}


def list_images(root: Path, is_labeled: Callable[[Path], bool]) -> tuple[list[Path], list[Path]]:
    """Return the sorted images under `root`, and the skipped ones: unlabeled images of other formats.

    Raises InputError for a directory that cannot be read, and for a labeled file of a format that cannot be decoded.
    """
    images, skipped = [], []
    for directory in walk_directories(root):
        files = [path for path in list_directory(directory) if _is_file(path)]
        supported = [path for path in files if path.suffix.lower() in SUFFIXES]
        stems = {path.stem for path in supported}  # a.heic beside a.jpg is the original of a converted copy
        other_images = [
            path for path in files if path.suffix.lower() in _OTHER_IMAGE_SUFFIXES and path.stem not in stems
        ]
        images += supported
        for path in other_images:
            if is_labeled(path):
                images.append(_require_decodable(path))
            elif path.suffix:
                skipped.append(path)
    return sorted(images), sorted(skipped)


def _is_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        if path.suffix:
            return True  # if it is an image, read_image reports it
        raise InputError(f"{path}: {error.strerror}. It may be a directory of images") from error


def _require_decodable(path: Path) -> Path:
    try:
        read_image(path)
    except InputError as error:
        raise InputError(
            f"{path}: it is labeled, but its format cannot be decoded. Convert it to JPEG or PNG"
        ) from error
    return path
