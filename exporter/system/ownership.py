"""Which existing files a command may replace: those that it wrote and that are unmodified.

A format with room for metadata holds its own checksum. Other files are listed in their directory's `ChecksumIndex`.
Release 0.1.0 wrote neither, so each writer has a fallback that recognizes its output by content.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from exporter.errors import ExporterError, InputError
from exporter.system.locks import lock_descriptor

CHECKSUM_KEY = "yolo_export_sha256"
CHECKSUM_PLACEHOLDER = "0" * 64
INDEX_NAME = ".yolo-export-checksums"
_EMBEDDED_CHECKSUM = re.compile(CHECKSUM_KEY.encode() + rb".{1,4}?([0-9a-f]{64})", re.DOTALL)
_LISTED_PATH_COUNT = 3


class OverwriteError(InputError):
    """An output would replace files that this tool did not write, or that were modified since."""

    @classmethod
    def from_paths(cls, paths: list[Path]) -> "OverwriteError":
        listed = ", ".join(map(str, paths[:_LISTED_PATH_COUNT]))
        if len(paths) > _LISTED_PATH_COUNT:
            listed += f" and {len(paths) - _LISTED_PATH_COUNT} more"
        return cls(
            f"refusing to replace {listed}: not recognized as this tool's unmodified output. "
            "Choose another output path, or pass --overwrite (overwrite=True in Python)"
        )


def find_unowned(paths: Iterable[Path], is_owned: Callable[[Path], bool]) -> list[Path]:
    """Return the existing `paths` that are not readable regular files for which `is_owned` is true."""

    def is_replaceable(path: Path) -> bool:
        try:
            return path.is_file() and is_owned(path)
        except OSError:
            return False

    return [path for path in paths if os.path.lexists(path) and not is_replaceable(path)]


def check_replaceable(paths: Iterable[Path], is_owned: Callable[[Path], bool], *, overwrite: bool) -> None:
    """Raise `OverwriteError` for existing `paths` that are not owned, unless `overwrite`. A directory always raises."""
    paths = list(paths)
    if directory := next(filter(os.path.isdir, paths), None):
        raise InputError(f"cannot write {directory}: it is a directory")
    if not overwrite and (unowned := find_unowned(paths, is_owned)):
        raise OverwriteError.from_paths(unowned)


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def embed_checksum(data: bytes) -> bytes:
    """Set the last `CHECKSUM_KEY`'s value to the SHA-256 of `data` with `CHECKSUM_PLACEHOLDER` as that value."""
    match = _EMBEDDED_CHECKSUM.match(data, max(0, data.rfind(CHECKSUM_KEY.encode())))
    if match is None:
        raise ValueError(f"data has no value for {CHECKSUM_KEY}")
    before, after = data[: match.start(1)], data[match.end(1) :]
    return before + hash_bytes(before + CHECKSUM_PLACEHOLDER.encode() + after).encode() + after


def embed_json_checksum(json_object: bytes) -> bytes:
    """Add the checksum as the last key of a non-empty JSON object."""
    entry = f',"{CHECKSUM_KEY}":"{CHECKSUM_PLACEHOLDER}"}}\n'
    return embed_checksum(json_object.rstrip().removesuffix(b"}") + entry.encode())


def verify_embedded_checksum(data: bytes, fallback: Callable[[bytes], bool]) -> bool:
    """Return whether `data` matches its embedded checksum. If it has none, return `fallback(data)`."""
    if CHECKSUM_KEY.encode() not in data:
        return fallback(data)
    try:
        return embed_checksum(data) == data
    except ValueError:
        return False


class ChecksumIndex:
    """The SHA-256 of each file written below `directory`, by relative path. Threads and processes may share it.

    It is stored as JSON lines that are appended as files are written, so that it survives a killed process.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self._path = directory, directory / INDEX_NAME
        try:
            self._checksums = _parse_index(self._path.read_bytes())
        except OSError:
            self._checksums = {}

    def verify_file(self, path: Path, fallback: Callable[[Path], bool] = lambda path: False) -> bool:
        """Return whether `path` matched its checksum when the index was read. If it had none, `fallback(path)`."""
        checksum = self._checksums.get(self._get_name(path))
        return hash_file(path) == checksum if checksum else fallback(path)

    def record_checksums(self, checksums: Mapping[Path, str | None]) -> None:
        """Append `checksums`. None marks a file that is being written incrementally."""
        with self._open_locked() as file:
            file.write(_format_index({self._get_name(path): checksum for path, checksum in checksums.items()}))

    def record_files(self, files: Mapping[str, bytes]) -> None:
        """Record the contents of `files`, by relative path, and compact the index."""
        self.record_checksums({self.directory / name: hash_bytes(data) for name, data in files.items()})
        self.compact_entries()

    def compact_entries(self) -> None:
        """Drop superseded entries and those of deleted files."""
        with self._open_locked() as file:
            file.seek(0)
            entries = _parse_index(file.read()).items()
            current = {name: checksum for name, checksum in entries if os.path.lexists(self.directory / name)}
            file.truncate(0)
            file.write(_format_index(current))

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    @contextlib.contextmanager
    def _open_locked(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("a+b") as file:
                lock_descriptor(file.fileno(), blocking=True)
                yield file
        except OSError as error:
            raise ExporterError(f"cannot write {self._path}: {error.strerror}") from error


def _format_index(checksums: Mapping[str, str | None]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in checksums.items()).encode()


def _parse_index(data: bytes) -> dict[str, str | None]:
    checksums = {}
    for line in data.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # a line that a full disk truncated
            name, checksum = json.loads(line)
            checksums[str(name)] = checksum
    return checksums
