"""Marking ONNX files and engine manifests as this tool's output, and recognizing them."""

from pathlib import Path

import msgspec
import onnx

from exporter.core.manifest import METADATA_KEY, Engine, Manifest
from exporter.errors import ExporterError
from exporter.export.onnx_source import load_or_infer_manifest
from exporter.graph.onnx_file import open_onnx
from exporter.system.ownership import (
    CHECKSUM_KEY,
    CHECKSUM_PLACEHOLDER,
    embed_checksum,
    hash_file,
    verify_embedded_checksum,
)


def embed_onnx_checksum(model: bytes) -> bytes:
    """Add a metadata entry. Concatenating serialized protobuf messages appends to their repeated fields."""
    entry = onnx.StringStringEntryProto(key=CHECKSUM_KEY, value=CHECKSUM_PLACEHOLDER)
    return embed_checksum(model + onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def is_owned_onnx(path: Path) -> bool:
    return verify_embedded_checksum(path.read_bytes(), lambda data: _is_legacy_onnx(path))


def is_owned_engine_file(path: Path) -> bool:
    """Return whether `path` is an unmodified engine manifest, or the plan that its manifest describes."""
    if path.suffix != ".json":
        record = read_engine_record(Path(f"{path}.json"))
        return record is not None and record.sha256 == hash_file(path)
    return read_engine_record(path) is not None and verify_embedded_checksum(
        path.read_bytes(), lambda data: msgspec.json.format(data, indent=-1) + b"\n" == data
    )


def read_engine_record(manifest_path: Path) -> Engine | None:
    try:
        return Manifest.from_json(manifest_path.read_bytes(), manifest_path).engine
    except (OSError, ExporterError):
        return None


def _is_legacy_onnx(path: Path) -> bool:
    """Release 0.1.0 wrote no checksum. Its file must have its original metadata and reproduce its probe output."""
    try:
        file = open_onnx(path)
        model = file.full_model
        return (
            (model.producer_name, model.doc_string) == ("yolo-export", "")
            and [entry.key for entry in model.metadata_props] == ["stride", "names", METADATA_KEY]
            and load_or_infer_manifest(file, None).names == file.names
        )
    except ExporterError:
        return False
