"""Where an export writes, which existing files it may replace, and which of them become stale."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exporter.core.boxes import format_shape
from exporter.core.manifest import Manifest
from exporter.data.images import PathLike
from exporter.errors import ExporterError, InputError
from exporter.export.checksums import is_owned_engine_file, is_owned_onnx, read_engine_record
from exporter.export.engine_names import list_engine_names
from exporter.graph.onnx_file import open_onnx
from exporter.serving.bundle_directory import BundleDirectory
from exporter.serving.bundles import TARGETS, Bundle
from exporter.system.atomic_write import check_writable, remove_files, write_atomically
from exporter.system.interrupts import defer_interrupts
from exporter.system.ownership import check_replaceable, find_unowned, hash_file


@dataclass
class FileChanges:
    """What an export did to existing files, each as a path and a description."""

    replaced: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def resolve_onnx_path(weights: Path, output: PathLike | None, output_dir: PathLike | None) -> Path:
    """Return the path of the ONNX file, after which the other outputs are named."""
    if output is None:
        return Path(weights.parent if output_dir is None else output_dir, f"{weights.stem}.onnx")
    path = Path(output)
    if weights.suffix.lower() == ".onnx":
        raise InputError(f"--output names a new ONNX file, and {weights} is already one. Use --output-dir")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--output must end in .onnx, got {path}. For a directory, use --output-dir")
    if output_dir is None:
        return path
    if path.parent != Path() and path.parent.resolve() != Path(output_dir).resolve():
        raise InputError(f"--output {path} is not in --output-dir {output_dir}. Give only one of them")
    return Path(output_dir, path.name)


@dataclass(frozen=True)
class Destination:
    onnx_path: Path
    overwrite: bool

    @property
    def directory(self) -> Path:
        return self.onnx_path.parent

    @property
    def stem(self) -> Path:
        return self.onnx_path.with_suffix("")

    def check_outputs(self, names: Collection[str], targets: Collection[str]) -> None:
        """Raise unless the ONNX and engine files in `names`, and the bundles for `targets`, may be written."""
        check_writable(self.directory)
        for target in sorted(set(targets).intersection(TARGETS)):
            BundleDirectory(self.stem, target, is_owned_onnx).check_files(overwrite=self.overwrite)
        check_replaceable(
            [self.directory / name for name in names],
            lambda path: is_owned_onnx(path) if path == self.onnx_path else is_owned_engine_file(path),
            overwrite=self.overwrite,
        )

    def publish_outputs(
        self, files: Mapping[str, bytes], bundles: Sequence[Bundle], manifest: Manifest, onnx_sha256: str
    ) -> FileChanges:
        """Write `files` and `bundles`, and delete this tool's unmodified outputs for the model that they replace."""
        targets = [bundle.target for bundle in bundles]
        self.check_outputs(files, targets)  # again, since a file can change during a long export
        changes = FileChanges()
        replaces_onnx = self.onnx_path.name in files and self.onnx_path.exists()
        previous = _read_manifest(self.onnx_path) if replaces_onnx else None
        for name in files:
            path = self.directory / name
            if path.exists() and path.suffix != ".json":
                changes.replaced.append(
                    f"{path} ({_describe_model(previous)})" if path == self.onnx_path else str(path)
                )
        stale_paths = self._find_stale_engines(files, onnx_sha256, changes)
        directories = {target: BundleDirectory(self.stem, target, is_owned_onnx) for target in TARGETS}
        for bundle in bundles:
            if paths := directories[bundle.target].list_files():
                changes.replaced.append(str(bundle.directory))
                stale_paths += [path for path in paths if self._get_name(path) not in bundle.files]
        if previous and _get_identity(previous) != _get_identity(manifest):
            for target in sorted(set(TARGETS).difference(targets)):
                stale_paths += _find_stale_bundle(directories[target], changes)
        write_atomically(
            self.directory, {**files, **{name: data for bundle in bundles for name, data in bundle.files.items()}}
        )
        with defer_interrupts():
            remove_files(self.directory, stale_paths)
            for bundle in bundles:
                directories[bundle.target].index.record_files(bundle.contents)
        return changes

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    def _find_stale_engines(self, written_names: Collection[str], onnx_sha256: str, changes: FileChanges) -> list[Path]:
        current_hashes, stale_paths = {onnx_sha256}, []
        if self.onnx_path.name not in written_names and self.onnx_path.is_file():
            current_hashes.add(hash_file(self.onnx_path))
        for name in list_engine_names(self.stem.name):
            plan, manifest = self.directory / name, self.directory / f"{name}.json"
            record = read_engine_record(manifest)
            if name in written_names or not plan.exists() or (record and record.onnx_sha256 in current_hashes):
                continue
            if find_unowned([plan, manifest], is_owned_engine_file):
                changes.notes.append(f"{plan} was not built from this ONNX file. It is another tool's or was edited")
            else:
                stale_paths += [plan, manifest]
                changes.removed.append(f"{plan} (built from an earlier ONNX file)")
        return stale_paths


def _find_stale_bundle(directory: BundleDirectory, changes: FileChanges) -> list[Path]:
    """Find a bundle to delete. It is deleted whole or not at all: the user's files in it may need the rest."""
    if not directory.list_files():
        return []
    if directory.has_user_files():
        changes.notes.append(
            f"{directory.path} holds the earlier model, and is kept since it has edited or added files"
        )
        return []
    changes.removed.append(f"{directory.path} (held the earlier model; --include {directory.target} writes it again)")
    return [path for path in directory.path.rglob("*") if path.is_file()]


def _read_manifest(path: Path) -> Manifest | None:
    try:
        return open_onnx(path).manifest
    except ExporterError:
        return None


def _get_identity(manifest: Manifest) -> tuple[object, ...]:
    """Return the fields that determine a model's results."""
    shape = manifest.batch_size, manifest.imgsz, manifest.dynamic
    return (
        manifest.checkpoint and manifest.checkpoint.sha256,
        manifest.precision,
        manifest.quantisation,
        manifest.nms,
        manifest.ends_in_top_k,
        manifest.preprocessing.dtype,
        manifest.raw_outputs,
        shape,
    )


def _describe_model(manifest: Manifest | None) -> str:
    if manifest is None or manifest.checkpoint is None:
        return "not written by yolo-export"
    shape = "dynamic shapes" if manifest.dynamic else format_shape((manifest.batch_size, *manifest.imgsz))
    return f"was {manifest.precision.upper()}, {shape}, from {manifest.checkpoint.file}"
