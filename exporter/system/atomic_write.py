"""Writing a set of files atomically: either all are replaced whole, or none is."""

import contextlib
import itertools
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from exporter.errors import ExporterError, InputError


def check_writable(directory: Path) -> None:
    """Fail before long work whose result could not be kept. Creates nothing."""
    existing = next(path for path in itertools.chain([directory], directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"cannot write to {directory}: {existing} is a file")
    if not os.access(existing, os.W_OK):
        raise InputError(f"cannot write to {directory}: it is read-only. Choose another directory with --output-dir")


@contextlib.contextmanager
def create_run_directory(kind: str, output_directory: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Use `output_directory`, or else create the first unused one of runs/KIND/exp, exp2 and so on.

    It is created at once, so that a concurrent run cannot take it, and removed if it stays empty.
    """
    if output_directory is not None:
        yield Path(output_directory)
        return
    candidates = (Path("runs", kind, f"exp{number if number > 1 else ''}") for number in itertools.count(1))
    directory = next(filter(_try_create_directory, candidates))
    try:
        yield directory
    finally:
        with contextlib.suppress(OSError):  # only an empty directory is removed
            os.removedirs(directory)


def _try_create_directory(directory: Path) -> bool:
    check_writable(directory.parent)
    try:
        directory.mkdir(parents=True)
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from error
    return True


@contextlib.contextmanager
def create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. On exit, remove those that were created and are still empty."""
    check_writable(directory)
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ExporterError(f"cannot write to {directory}: {error.strerror}") from error
    try:
        yield
    finally:
        _remove_empty_directories(created)


def stat_files(directory: Path, names: Iterable[str]) -> dict[str, os.stat_result]:
    """Return the status of each of `names` that exists in `directory`."""
    return {name: (directory / name).stat() for name in names if (directory / name).exists()}


def write_atomically(
    directory: Path,
    files: Mapping[str, bytes],
    *,
    sync: bool = True,
    removed: Mapping[str, os.stat_result] | None = None,
) -> None:
    """Write every file under a temporary name, then rename them all. A name may include subdirectories.

    A file keeps the mode and owner of the one that it replaces, or of its entry in `removed`, the status of files that
    the caller has already deleted. `sync` flushes each to disk first. The caller checks ownership: see `ownership`.
    """
    for name in files:
        if (directory / name).is_dir():
            raise InputError(f"cannot write {directory / name}: it is a directory")
    staged = {name: (directory / name).with_name(f".{uuid.uuid4().hex}.part") for name in files}
    directories = {directory, *(path.parent for path in staged.values())}
    missing = [path for path in directories if not path.exists()]
    new_directories = {path for parent in missing for path in (parent, *parent.parents) if not path.exists()}
    try:
        for entry in directories:
            check_writable(entry)
            entry.mkdir(parents=True, exist_ok=True)
        previous = {**(removed or {}), **stat_files(directory, files)}
        for name, temporary in staged.items():
            with temporary.open("xb") as file:
                if name in previous:
                    _copy_permissions(previous[name], temporary)
                file.write(files[name])
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        try:
            _rename_files(directory, staged)
        except KeyboardInterrupt:  # too late to keep the old set, so complete the new one
            _rename_files(directory, staged)
            raise
    except OSError as error:
        raise ExporterError(f"cannot write to {directory}: {error.strerror}") from error
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
        _remove_empty_directories(new_directories)


def remove_files(directory: Path, paths: Iterable[Path]) -> None:
    """Delete `paths`, and the subdirectories of `directory` that this leaves empty."""
    parents: set[Path] = set()
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise ExporterError(f"cannot remove {path}: {error.strerror}") from error
        parents.update(directory / parent for parent in path.relative_to(directory).parents[:-1])
    _remove_empty_directories(parents)


def remove_leftovers(directory: Path) -> None:
    """Delete the temporary files of a killed process. No other process may be writing to the directory."""
    for path in directory.glob(f".{'[0-9a-f]' * 32}.part"):
        path.unlink()


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in sorted(directories, reverse=True):
        with contextlib.suppress(OSError):
            directory.rmdir()


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    """Copy as much as this user and file system allow."""
    if sys.platform != "win32":
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, *owner)
    with contextlib.suppress(OSError):
        path.chmod(status.st_mode & 0o777)


def _rename_files(directory: Path, staged: Mapping[str, Path]) -> None:
    for name, temporary in staged.items():
        if temporary.exists():
            temporary.replace(directory / name)
