"""Two Triton model repositories with the same interface and results, and the files that deploy either."""

import shlex
from collections.abc import Mapping
from typing import Any

import cv2
import msgspec
import numpy as np

from exporter.core.input_spec import InputSpec
from exporter.core.manifest import Manifest
from exporter.core.synthetic_images import make_synthetic_image
from exporter.engine.options import DEFAULT_MAX_BATCH
from exporter.runtime.triton import contract
from exporter.serving import steps
from exporter.serving import triton_config as config
from exporter.serving.bundle_source import Bundle, BundleSource, SerializedEngine, make_labels_file, render_template
from exporter.serving.plan_builders import BACKEND_PLAN, DETECTOR_PLAN, ONNX_FILE

_MODEL_PY = b"from exporter.serving.backend import TritonPythonModel  # noqa: F401\n"
_DEPLOYMENT_FILES = ("Dockerfile", "compose.yaml", "kubernetes.yaml", "prometheus-adapter.yaml")


def make_triton_bundle(source: BundleSource) -> Bundle:
    manifest, record, directory = source.manifest, source.manifest.engine, source.get_directory("triton")
    has_executed_engine, has_native_engine, incompatibility = (
        _has_executed_engine(manifest),
        _has_native_engine(manifest),
        _find_native_incompatibility(manifest),
    )
    network = b""
    if not has_native_engine:
        network = source.make_network().serialize_model()
        source.verify_model(network, "the ensemble's network")
    contents = make_files(source, network, manifest.to_json())

    notes = [
        f"python/: a Detector on the {'engine' if has_executed_engine else 'ONNX file'}. "
        f"ensemble/: Triton's {'TensorRT' if has_native_engine else 'ONNX Runtime'} backend. Neither was started"
    ]
    if incompatibility:
        notes.append(f"The engine is not in the ensemble: {incompatibility}")
    if record and has_native_engine and record.profile.max[0] == 1:
        notes.append("The engine takes one image at a time. For dynamic batching, export with --dynamic")
    if record and (has_executed_engine or has_native_engine):
        notes.append("The container rebuilds the engine at startup if its TensorRT or GPU cannot load this one")
    notes.append(f"YOLO_EXPORT_CLONE=PATH docker compose -f {shlex.quote(str(directory / 'compose.yaml'))} up --build")
    notes.append(f"yolo-run grpc://127.0.0.1:8001/{source.name} --source IMAGES")
    return Bundle("Triton", directory, contents, notes)


def make_files(source: BundleSource, network: bytes, manifest_text: str) -> dict[str, bytes]:
    """Return the bundle's files. `network` is the ensemble's ONNX file, if it has no engine."""
    contents = {name: render_template(name, **make_template_values(source)) for name in _DEPLOYMENT_FILES}
    contents["labels.txt"] = make_labels_file(source.manifest.names)
    parameters = {contract.MANIFEST: manifest_text, **contract.to_parameters(source.manifest.get_default_thresholds())}
    forms = {
        "python": _make_python_repository(source, parameters),
        "ensemble": _make_ensemble_repository(source, network, parameters),
    }
    return contents | {f"{form}/{name}": data for form, files in forms.items() for name, data in files.items()}


def make_template_values(source: BundleSource) -> dict[str, object]:
    manifest, record = source.manifest, source.manifest.engine
    return {
        "name": source.name,
        "resource": "yolo-" + source.name.lower().replace("_", "-"),
        "tensorrt_package": record.builder if record and _has_executed_engine(manifest) else None,
        "version_compatible": bool(record and _has_native_engine(manifest) and record.version_compatible),
    }


def _has_executed_engine(manifest: Manifest) -> bool:
    """Return whether the export executed its engine. Only such an engine is known to run in a Detector."""
    return bool(manifest.engine and manifest.engine.executed)


def _has_native_engine(manifest: Manifest) -> bool:
    return bool(manifest.engine and not _find_native_incompatibility(manifest))


def _find_native_incompatibility(manifest: Manifest) -> str | None:
    """Return the reason that Triton's TensorRT backend cannot serve the engine, if any."""
    if manifest.engine is None:
        return None
    if manifest.engine.builder != "tensorrt":
        return "Triton's TensorRT backend cannot load a TensorRT-RTX plan"
    if manifest.has_selection:
        return f"it ends in {'NMS' if manifest.nms else 'a top-k selection'}, and the ensemble's last step takes rows"
    if manifest.engine.profile.min[0] > 1:
        return "it cannot take a single image. Export with --dynamic"
    return None


def _make_python_repository(source: BundleSource, parameters: dict[str, str]) -> dict[str, bytes]:
    has_executed_engine = _has_executed_engine(source.manifest)
    files, batch = {f"1/{ONNX_FILE}": source.model}, DEFAULT_MAX_BATCH
    if has_executed_engine and source.serialized_engine and source.manifest.engine:
        files = _make_plan_files(DETECTOR_PLAN, source.serialized_engine, source.model)
        batch = max(batch, source.manifest.engine.profile.max[0])
    detector_parameters = steps.DetectorParameters(DETECTOR_PLAN if has_executed_engine else ONNX_FILE)
    model = config.make_model_config(
        source.name,
        "python",
        [config.IMAGE, config.THRESHOLDS],
        config.make_result_tensors(source.manifest),
        batch=batch,
        kind="GPU" if has_executed_engine else "AUTO",
        parameters={steps.STEP: steps.DETECT}
        | parameters
        | contract.to_parameters(contract.Limits(), detector_parameters),
    )
    return _make_python_model_files(model, _encode_warmup_image(source), files)


def _make_ensemble_repository(
    source: BundleSource, onnx_network: bytes, parameters: dict[str, str]
) -> dict[str, bytes]:
    manifest, name, has_native_engine = source.manifest, source.name, _has_native_engine(source.manifest)
    if has_native_engine and source.serialized_engine and manifest.engine:
        backend, file_name, max_batch_size = "tensorrt", BACKEND_PLAN, manifest.engine.profile.max[0]
        files = _make_plan_files(file_name, source.serialized_engine, source.model)
    else:
        backend, file_name, max_batch_size = "onnxruntime", ONNX_FILE, DEFAULT_MAX_BATCH
        files = {f"1/{file_name}": onnx_network}
    batch_dims = [1] if max_batch_size == 1 else []
    network_input, *network_outputs = config.make_network_tensors(manifest, *batch_dims)
    network = config.make_model_config(
        f"{name}_network",
        backend,
        [network_input],
        network_outputs,
        batch=0 if batch_dims else max_batch_size,
        kind="GPU" if has_native_engine else "AUTO",
        default_model_filename=file_name,
    )
    images, *outputs = config.make_network_tensors(manifest)
    preprocessing = {steps.STEP: steps.LETTERBOX} | contract.to_parameters(contract.Limits())
    if manifest.preprocessing != InputSpec():
        preprocessing[steps.INPUT_SPEC] = msgspec.json.encode(manifest.preprocessing).decode()
    letterbox = config.make_model_config(
        f"{name}_letterbox",
        "python",
        [config.IMAGE],
        [images, config.IMAGE_SIZE],
        batch=max_batch_size,
        kind="CPU",
        parameters=preprocessing,
    )
    nms = config.make_model_config(
        f"{name}_nms",
        "python",
        [*outputs, config.IMAGE_SIZE, config.THRESHOLDS],
        config.make_result_tensors(manifest),
        batch=max_batch_size,
        kind="CPU",
        parameters={steps.STEP: steps.NMS} | parameters,
    )
    return {
        # Triton requires a version directory even for an ensemble, and archives and Git drop an empty one.
        **_make_model_files(config.make_ensemble_config(name, [letterbox, network, nms]), {"1/.keep": b""}),
        **_make_python_model_files(letterbox, _encode_warmup_image(source), {}),
        **_make_model_files(network, files),
        **_make_python_model_files(nms, np.array(manifest.imgsz, "<i4").tobytes(), {}),
    }


def _make_plan_files(plan_name: str, serialized_engine: SerializedEngine, onnx_model: bytes) -> dict[str, bytes]:
    """Return a plan with the manifest and ONNX file that the launcher needs to check and rebuild it."""
    return {
        f"1/{plan_name}": serialized_engine.plan,
        f"1/{plan_name}.json": serialized_engine.manifest,
        f"1/{ONNX_FILE}": onnx_model,
    }


def _encode_warmup_image(source: BundleSource) -> bytes:
    """Return a JPEG as a serialized string tensor: a 4-byte length, then the bytes."""
    data = cv2.imencode(".jpg", make_synthetic_image(0, source.manifest.imgsz))[1].tobytes()
    return len(data).to_bytes(4, "little") + data


def _make_python_model_files(model: Any, warmup_data: bytes, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return _make_model_files(model, {"1/model.py": _MODEL_PY, f"warmup/{config.WARMUP_FILE}": warmup_data, **files})


def _make_model_files(model: Any, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {f"{model.name}/{name}": data for name, data in {"config.pbtxt": config.to_pbtxt(model), **files}.items()}
