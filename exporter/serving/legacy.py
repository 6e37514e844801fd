"""Recognize the unmodified files in a bundle of release 0.1.0, which has no checksum index.

Each is generated again from the manifest in the bundle, with that release's templates, and compared.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from exporter.core.manifest import Manifest
from exporter.errors import ExporterError
from exporter.graph.onnx_file import DEEPSTREAM_KEY
from exporter.runtime.triton import contract
from exporter.serving.bundle_source import BundleSource, SerializedEngine, make_labels_file, render_template
from exporter.serving.deepstream import CONFIG, make_config_values
from exporter.serving.plan_builders import DETECTOR_PLAN, ONNX_FILE
from exporter.system.ownership import hash_bytes, hash_file

_TEMPLATES = "0.1.0"
_CONFIG_HEADING = b"# Written by yolo-export. The next export replaces it.\n"


def find_deepstream_files(directory: Path, paths: Sequence[Path]) -> set[Path]:
    """Return those of `paths` that are unmodified."""
    unmodified = set()
    config = directory / CONFIG
    batch_match = (
        re.search(rb"(?m)^model-engine-file=.*_b(\d+)_gpu0", config.read_bytes()) if config.is_file() else None
    )
    for path in paths:
        if path.suffix != ".onnx" or not path.stem.endswith(hash_file(path)[:8]):
            continue
        try:
            metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
            manifest = Manifest.from_json(metadata[DEEPSTREAM_KEY], path)
        except (DecodeError, KeyError, ExporterError):
            continue
        batch_size = int(batch_match[1]) if batch_match and manifest.dynamic else manifest.batch_size
        values = make_config_values(manifest, path.name, batch_size) | {"full_precision": manifest.precision == "fp32"}
        expected = {
            CONFIG: render_template(f"{_TEMPLATES}/{CONFIG}", **values),
            "labels.txt": make_labels_file(manifest.names),
        }
        unmodified |= {path, *_find_equal_files(directory, expected)}
    return unmodified


def find_triton_files(
    directory: Path, model_name: str, paths: Sequence[Path], is_owned_onnx: Callable[[Path], bool]
) -> set[Path]:
    """Return those of `paths` that are unmodified."""
    try:
        from exporter.serving import triton, triton_config
    except ModuleNotFoundError:  # without tritonclient, no config can be generated
        return set()
    configs = [directory / name / "config.pbtxt" for name in (f"python/{model_name}", f"ensemble/{model_name}_nms")]
    texts = (triton_config.read_parameter(path, contract.MANIFEST) for path in configs)
    manifest_text = next(filter(None, texts), "")
    try:
        manifest = Manifest.from_json(manifest_text, directory)
    except ExporterError:
        return set()
    source = BundleSource(
        directory / model_name, b"", manifest, SerializedEngine(b"", b"") if manifest.engine else None
    )
    expected = triton.make_files(source, network=b"", manifest_text=manifest_text)
    values = triton.make_template_values(source)
    values["engine"] = manifest.engine if values["tensorrt_package"] else None
    for name in ("Dockerfile", "compose.yaml", "kubernetes.yaml"):
        expected[name] = render_template(f"{_TEMPLATES}/{name}", **values)
    for name, data in expected.items():
        if name.endswith(".pbtxt"):
            expected[name] = _CONFIG_HEADING + data.partition(b"\n")[2]
    unmodified = _find_equal_files(directory, expected)

    plan_hashes = {manifest.engine.sha256} if manifest.engine else set()
    for path in paths:
        if path.name == f"{DETECTOR_PLAN}.json":
            try:
                record = Manifest.from_json(path.read_bytes(), path).engine
            except ExporterError:
                continue
            unmodified.add(path)
            plan_hashes |= {record.sha256} if record else set()
    unmodified |= {path for path in paths if path.suffix in (".engine", ".plan") and hash_file(path) in plan_hashes}
    models = (path for path in paths if path.name == ONNX_FILE)
    return unmodified | {
        path for path in models if is_owned_onnx(path) or _is_ensemble_network(path, directory, model_name)
    }


def _is_ensemble_network(path: Path, directory: Path, model_name: str) -> bool:
    """Return whether the weights at `path` are among the exported ONNX file's. The network has no metadata."""
    if path.parents[1].name != f"{model_name}_network":
        return False
    for exported in (
        directory / "python" / model_name / "1" / ONNX_FILE,
        directory.with_name(directory.name.removesuffix("-triton") + ".onnx"),
    ):
        try:
            weights = _hash_weights(path)
            if weights and weights <= _hash_weights(exported):
                return True
        except (OSError, DecodeError):
            continue
    return False


def _hash_weights(path: Path) -> set[str]:
    return {hash_bytes(tensor.SerializeToString()) for tensor in onnx.load(path).graph.initializer}


def _find_equal_files(directory: Path, expected: dict[str, bytes]) -> set[Path]:
    paths = {directory / name: data for name, data in expected.items()}
    return {path for path, data in paths.items() if path.is_file() and path.read_bytes() == data}
