"""The bundles of `--include triton` and `--include deepstream`. Each target's module is imported on demand."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from exporter.core.boxes import Shape
from exporter.core.extras import import_extra
from exporter.core.manifest import Manifest
from exporter.core.progress import Progress
from exporter.errors import InputError
from exporter.runtime.triton.connection import require_tritonclient
from exporter.serving.bundle_source import Bundle, BundleSource, SerializedEngine

__all__ = ["TARGETS", "Bundle", "check_targets", "make_bundles"]

_SERVERS = ("triton", "deepstream")
TARGETS = (*_SERVERS, "openvino", "sample")
"""Every format that is a directory of generated files."""


def check_targets(include: Collection[str]) -> None:
    """Raise `InputError` if a target's dependency is missing. Call this before the export's slow steps."""
    if "triton" in include:
        require_tritonclient()
    if "openvino" in include:
        import_extra("openvino", "--include openvino")


def make_bundles(
    include: Collection[str],
    stem: Path,
    model: bytes,
    manifest: Manifest,
    shape: Shape,
    engine: Path | None,
    files: Mapping[str, bytes],
    progress: Progress,
) -> list[Bundle]:
    """Build the bundles in memory. If there is an `engine`, `files` holds it and its manifest."""
    if not set(include).intersection(_SERVERS):
        return []
    if manifest.checkpoint is None:
        raise InputError(f"{stem.name}.onnx is another tool's file. For Triton or DeepStream, export the checkpoint")
    serialized_engine = SerializedEngine(files[engine.name], files[f"{engine.name}.json"]) if engine else None
    size = (manifest.engine.profile.opt if manifest.engine else shape)[1:]
    source = BundleSource(stem, model, replace(manifest, imgsz=size), serialized_engine)
    progress("Writing the files for serving", 0, None)
    bundles = []
    if "triton" in include:
        from exporter.serving.triton import make_triton_bundle

        bundles.append(make_triton_bundle(source))
    if "deepstream" in include:
        from exporter.serving.deepstream import make_deepstream_bundle

        bundles.append(make_deepstream_bundle(source, shape[0]))
    return bundles
