"""Resolving a dataset's paths, which were often written on another machine."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from exporter.errors import InputError

_MAX_PATH_LENGTH = 4096
_ROBOFLOW_ENTRY = re.compile(r"\.\./((?:train|valid|test)/images)")


@dataclass(frozen=True, slots=True)
class ResolvedPath:
    path: Path
    origin: str
    """The normalized path as the dataset's author wrote it. Different origins denote different files."""
    is_relocated: bool
    """Whether `path` was found by a search, because `origin` does not exist."""

    def derive_path(self, path: Path) -> "ResolvedPath":
        """Return `path`, which was found relative to this path, with the corresponding origin."""
        origin = os.path.normpath(Path(self.origin, os.path.relpath(path, self.path)))
        return ResolvedPath(path, origin, self.is_relocated)


def parse_path(text: str, context: str) -> Path:
    """Parse a POSIX or Windows path. `context` names the file and line in errors."""
    if len(text) > _MAX_PATH_LENGTH:
        raise InputError(f"{context}: {text[:60]}... was not found: a path has at most {_MAX_PATH_LENGTH} characters")
    return Path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 (does not raise for an unknown user)


def list_path_suffixes(path: Path) -> list[Path]:
    """Return the trailing parts of `path`, longest first, without its drive and its `..` components."""
    windows_path = PureWindowsPath(path)
    parts = [part for part in windows_path.parts[bool(windows_path.anchor) :] if part != ".."]
    return [Path(*parts[start:]) for start in range(len(parts))]


def select_unique_path(paths: Sequence[Path], context: str) -> Path:
    """Return the first of the existing `paths`. Raises InputError if another one is a different file."""
    for path in paths[1:]:
        if not path.samefile(paths[0]):
            raise InputError(f"{context} is ambiguous: both {paths[0]} and {path} match. Write the intended path")
    return paths[0]


def resolve_entry(entry: str, root: str, directory: Path, context: str) -> ResolvedPath:
    """Resolve a split's `entry` under the `root` (`path:`) of a data.yaml that is in `directory`."""
    declared_path = parse_path(root, context) / parse_path(entry, context)
    literal_paths = [directory / declared_path]
    upstream = [base / declared_path for base in _list_upstream_roots(directory)]
    if not root and (match := _ROBOFLOW_ENTRY.fullmatch(entry)):
        literal_paths.append(directory / match[1])  # what Roboflow means; the other may belong to another dataset
        upstream = []
    suffixes = list_path_suffixes(declared_path)
    if len(suffixes) > 1 and declared_path.name == "images" and declared_path.parent.name != directory.absolute().name:
        suffixes.pop()  # valid/images and train/images must not both resolve to images
    local = [[directory / suffix] for suffix in suffixes]
    # Upstream's repository has its own data/images, which must not shadow the directory that `path:` names.
    groups = [literal_paths, upstream, *local] if root else [literal_paths, *local, upstream]
    path = _find_path(groups, f"{context}: {entry}")
    return ResolvedPath(path, _normalize_path(path if path in upstream else literal_paths[0]), path != literal_paths[0])


def resolve_list_line(line: str, list_file: ResolvedPath, root: Path, directory: Path, context: str) -> ResolvedPath:
    """Resolve a line of `list_file`, for a data.yaml that is in `directory` and whose `path:` is `root`."""
    declared_path = parse_path(line, context)
    if os.path.exists(path := list_file.path.parent / declared_path):  # noqa: PTH110
        return (
            ResolvedPath(path, _normalize_path(path), False)
            if declared_path.is_absolute()
            else list_file.derive_path(path)
        )
    bases = (directory / root, directory, list_file.path.parent)
    literal_paths = [base / declared_path for base in bases]
    if not line.startswith("./"):  # upstream reads those relative to the list
        literal_paths += [base / declared_path for base in _list_upstream_roots(directory)]
    suffixes = ([base / suffix for base in bases] for suffix in list_path_suffixes(declared_path))
    path = _find_path([*([path] for path in literal_paths), *suffixes], f"{context}: {line}")
    if path in literal_paths:
        return ResolvedPath(path, _normalize_path(path), is_relocated=False)
    return ResolvedPath(path, os.path.normpath(declared_path), is_relocated=True)


def _normalize_path(path: Path) -> str:
    return os.path.normpath(path.absolute())


def _list_upstream_roots(directory: Path) -> list[Path]:
    """List the candidates for upstream's repository root: the parent of data/, and the working directory."""
    directory = directory.resolve()
    return [directory.parent, Path.cwd()] if directory.name == "data" else [Path.cwd()]


def _find_path(groups: Sequence[Sequence[Path]], context: str) -> Path:
    """Return the existing path of the first group that has one. The paths of a group are equally plausible."""
    for group in groups:
        if matches := list(filter(os.path.exists, dict.fromkeys(group))):  # does not raise for an invalid name
            return select_unique_path(matches, context)
    searched = dict.fromkeys(str(path) for group in groups for path in group)
    raise InputError(f"{context} was not found. Tried {', '.join(searched)}")
