"""Reading a model file for `describe_model`, in its child process."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np

from exporter.core.boxes import Size
from exporter.core.built_in_nms import OUTPUTS
from exporter.core.head import Head
from exporter.core.manifest import Drift, Manifest
from exporter.core.output_spec import FINAL_COLUMN_COUNT
from exporter.data.images import read_file
from exporter.engine.probe import probe_tensorrt
from exporter.errors import ExporterError, InputError
from exporter.graph.core import get_dims, get_dtype
from exporter.graph.onnx_file import get_graph_inputs, open_onnx
from exporter.graph.outputs import INPUT
from exporter.info.model import ModelFormat, ModelReport, TensorReport
from exporter.runtime import Detector
from exporter.runtime.gpu.engine_file import EngineFile, open_engine
from exporter.system.gpu import choose_gpu, explain_missing_gpu
from exporter.system.ownership import hash_bytes


def inspect_model(send: Callable[[ModelReport], None], path: Path, model_format: ModelFormat) -> None:
    """Send the report twice: before the runtime is tried, which may crash, and after."""
    data = read_file(path)
    report = ModelReport(path=str(path), format=model_format, size=len(data), sha256=hash_bytes(data))
    engine = open_engine(path) if model_format == "engine" else None
    if engine:
        report = _describe_engine(report, engine)
    else:
        report = (_describe_onnx if model_format == "onnx" else _describe_checkpoint)(report, path)
    send(report)
    try:
        send(_check_engine(report, engine) if engine else _run_blank_image(report, path))
    except ExporterError as error:
        send(replace(report, can_run=False, cause=str(error)))


def _describe_checkpoint(report: ModelReport, path: Path) -> ModelReport:
    if find_spec("torch") is None:
        raise InputError("reading a checkpoint needs PyTorch. Install it with: pip install torch")
    from exporter.model.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(path)
    parameter_count = sum(parameter.numel() for parameter in checkpoint.network.parameters())
    weights = "EMA weights" if checkpoint.weights == "ema" else "The weights under its `model` key"
    return replace(
        report,
        task=checkpoint.head.task,
        names=checkpoint.names,
        inputs=(TensorReport(INPUT, "float32", (1, 3, *checkpoint.imgsz)),),
        outputs=_describe_outputs(checkpoint.head, 1, checkpoint.imgsz),
        precision="fp32",
        provenance=(f"{weights}, {parameter_count:,} parameters",),
    )


def _describe_onnx(report: ModelReport, path: Path) -> ModelReport:
    file = open_onnx(path)
    inputs, outputs = (
        tuple(TensorReport(value.name, get_dtype(value).name, tuple(get_dims(value))) for value in values)
        for values in (get_graph_inputs(file.full_model), file.full_model.graph.output)
    )
    report = replace(
        report, task=file.contract.task, names=file.names, inputs=inputs, outputs=outputs, precision=file.precision
    )
    if file.manifest:
        return _add_manifest(report, file.manifest)
    producer = f"{file.full_model.producer_name} {file.full_model.producer_version}".strip() or "an unnamed tool"
    return replace(report, provenance=(f"Written by {producer}, with no manifest",))


def _describe_engine(report: ModelReport, file: EngineFile) -> ModelReport:
    manifest, record = file.manifest, file.record
    if not (manifest and record):
        return replace(
            report, names=file.names, provenance=(f"Taken for a {file.label} plan; {file.path.name}.json is missing",)
        )
    batch, height, width = (
        low if low == high else None for low, high in zip(record.profile.min, record.profile.max, strict=True)
    )
    size = (height, width) if height and width else None
    inputs = (TensorReport(INPUT, "float32", (batch, 3, height, width)),)
    outputs = _describe_outputs(manifest.head, batch, size)
    if nms := manifest.nms:
        shapes = (1,), (nms.max_det, 4), (nms.max_det,), (nms.max_det,)
        fields = zip(OUTPUTS, ("int32", "float32", "float32", "int32"), shapes, strict=True)
        outputs = tuple(TensorReport(name, dtype, (batch, *shape)) for name, dtype, shape in fields)
    elif manifest.ends_in_top_k:
        row_count = min(manifest.outputs.default_thresholds.max_det, outputs[0].shape[-1] or sys.maxsize)
        outputs = (
            replace(outputs[0], shape=(batch, row_count, FINAL_COLUMN_COUNT + manifest.outputs.extra_column_count)),
            *outputs[1:],
        )
    report = replace(report, task=manifest.task, names=manifest.names, precision=manifest.precision)
    if manifest.checkpoint is None:
        inputs, outputs = ([TensorReport(None, None, tensor.shape) for tensor in side] for side in (inputs, outputs))  # type: ignore[assignment]
    return _add_manifest(replace(report, inputs=tuple(inputs), outputs=tuple(outputs)), manifest)


def _describe_outputs(head: Head, batch: int | None, size: Size | None) -> tuple[TensorReport, ...]:
    """Describe the outputs. If `size` is None, the axes that differ between two sizes are dynamic."""
    sizes = (size, size) if size else ((head.max_stride,) * 2, (2 * head.max_stride,) * 2)
    shapes = zip(head.output_spec.names, *map(head.get_output_shapes, sizes), strict=True)
    return tuple(
        TensorReport(name, "float32", (batch, *(a if a == b else None for a, b in zip(first, second, strict=True))))
        for name, first, second in shapes
    )


def _add_manifest(report: ModelReport, manifest: Manifest) -> ModelReport:
    provenance, verification = tuple(_list_provenance(manifest)), tuple(_list_verification(manifest))
    return replace(report, provenance=provenance, verification=verification, manifest=msgspec.to_builtins(manifest))


def _list_provenance(manifest: Manifest) -> Iterator[str]:
    if origin := manifest.checkpoint:
        yield f"From {origin.file}, SHA-256 {origin.sha256[:12]}" + (", EMA weights" if origin.weights == "ema" else "")
    else:
        yield "From another tool's ONNX file"
    yield f"Opset {manifest.opset}; {', '.join(f'{name} {version}' for name, version in manifest.versions.items())}"
    if engine := manifest.engine:
        shapes = engine.profile.format_range()
        yield f"Built by {engine.builder} {engine.builder_version} for {engine.describe_target()}; takes {shapes}"


def _list_verification(manifest: Manifest) -> Iterator[str]:
    if checked := manifest.verification:
        images = f"{checked.synthetic_images} synthetic images and {checked.user_images} from files"
        yield f"The ONNX graph against PyTorch, on {images}: {_describe_drift(checked.drift, manifest)}"
    if quantisation := manifest.quantisation:
        held_out = quantisation.held_out
        lost = f"{held_out.lost} of {held_out.detections} detections lost"
        yield f"INT8, simulated on {held_out.images} held-out images: {lost}"
    if engine := manifest.engine:
        if not engine.executed:
            yield "The engine was built only: it has not been run"
        elif engine.drift:
            yield f"The engine, run on a GPU: {_describe_drift(engine.drift, manifest)}"
        else:
            yield f"The engine, run on a GPU: {engine.detections_compared} confident detections compared"


def _describe_drift(drift: Drift, manifest: Manifest) -> str:
    box = "" if not manifest.outputs.has_boxes else f"center error {drift.centre_cells:.2g} cells, "
    return f"worst {box}score error {drift.score:.2g}"


def _run_blank_image(report: ModelReport, path: Path) -> ModelReport:
    detector = Detector(path)
    detector(np.zeros((32, 32, 3), np.uint8))
    return replace(report, can_run=True, runtime=detector.backend)


def _check_engine(report: ModelReport, file: EngineFile) -> ModelReport:
    """Compare the manifest with this machine. The plan is not deserialized, since it may hold code for the CPU."""
    gpu = choose_gpu(None)
    if gpu is None:
        raise InputError(f"it needs an NVIDIA GPU, and {explain_missing_gpu(None)}")
    file.check_gpu(gpu)
    result = probe_tensorrt(file.package, gpu)
    file.check_version(result.version)
    runtime, record = f"{file.label} {result.version} on {gpu.name}", file.record
    if record is None:
        return replace(report, runtime=runtime, cause="no manifest says which GPU and TensorRT it was built for")
    if record.target_sms and not result.runs_portable_plan:
        raise file.make_rebuild_error(
            f"was built for {record.describe_target()}, and this GPU is {gpu.name} (SM {gpu.sm})"
        )
    if file.package == "tensorrt-rtx" and record.builder_version != result.version:
        return replace(report, runtime=runtime, cause=f"it was built by TensorRT-RTX {record.builder_version}")
    return replace(report, can_run=True, runtime=runtime)
