"""The export job. Every output is created and verified in memory before any is written."""

import importlib.util
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from exporter.core.boxes import Size
from exporter.core.manifest import Manifest
from exporter.core.progress import Progress, ignore_progress
from exporter.data.images import PathLike, find_images
from exporter.engine.builders import Builder, NoBuilderError, choose_builder
from exporter.engine.options import EngineOptions
from exporter.errors import ExporterError, InputError
from exporter.export.checksums import embed_onnx_checksum
from exporter.export.destination import Destination, resolve_onnx_path
from exporter.export.engine_names import get_engine_name
from exporter.export.engine_step import EngineSource, make_engine
from exporter.export.handover import make_handover_bundles
from exporter.export.int8.options import INT8_OPSET, Int8
from exporter.export.interface import Interface
from exporter.export.onnx_source import load_or_infer_manifest, make_onnx_predictor
from exporter.export.request import (
    NmsRequest,
    check_onnx_option_conflicts,
    check_request,
    resolve_formats,
    resolve_nms_overrides,
)
from exporter.export.sampling import sample_evenly
from exporter.graph.onnx_file import DEFAULT_OPSET, open_onnx
from exporter.graph.outputs import INPUT
from exporter.serving.bundles import Bundle, make_bundles
from exporter.system.ownership import embed_json_checksum, hash_bytes, hash_file

MAX_USER_IMAGES = 64


@dataclass(frozen=True)
class ExportReport:
    onnx: Path
    manifest: Manifest
    """With `engine` filled in if one was built."""
    engine: Path | None = None
    no_engine_because: str | None = None
    """Set when an engine would have been built, had TensorRT been usable."""
    notes: list[str] = field(default_factory=list)
    bundles: list[Bundle] = field(default_factory=list)
    """The directories for Triton, DeepStream and OpenVINO, and the sample."""
    replaced: list[str] = field(default_factory=list)
    """The existing outputs that were replaced: each path and, for the ONNX file, what it held."""
    removed: list[str] = field(default_factory=list)
    """The earlier model's engines and bundles that were deleted: each path and the reason."""

    @property
    def runnable(self) -> Path:
        """The fastest file that is known to run on this machine."""
        return self.engine if self.engine and self.manifest.engine and self.manifest.engine.executed else self.onnx


def export(
    weights: PathLike,
    *,
    imgsz: int | Size | None = None,
    batch_size: int | None = None,
    dynamic: bool = False,
    fp16: bool = False,
    int8: Int8 | None = None,
    opset: int | None = None,
    nms: NmsRequest = False,
    end2end: bool = False,
    input: str = "float32",
    raw_heads: bool = False,
    include: Collection[str] = (),
    source: PathLike | Iterable[PathLike] | None = None,
    output: PathLike | None = None,
    output_dir: PathLike | None = None,
    overwrite: bool = False,
    engine: EngineOptions | None = None,
    trust_repo: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> ExportReport:
    """Export a .pt checkpoint, or build the engine for an .onnx file.

    With no `include`, an engine is built if TensorRT is usable. If it fails, the verified ONNX file is written before
    the error is raised. `source` names images to verify on. `nms` ends the model in NMS: with the family's default
    settings if it is True, and a mapping replaces some of them. `end2end` exports the one-to-one branch, which needs no
    NMS. `trust_repo` is a fork's directory, whose code is run.

    For other runtimes, `input="uint8"` takes OpenCV's images, and `raw_heads` leaves the decode out.

    `output` is the ONNX file's path, and the other outputs are named after it. Without `overwrite`, an existing file
    that is not the unmodified output of an earlier export raises `OverwriteError` before the export starts.
    """
    weights, options = Path(weights), engine or EngineOptions()
    from_onnx = weights.suffix.lower() == ".onnx"
    check_request(weights, imgsz, batch_size, int8, opset, include, from_onnx)
    destination = Destination(resolve_onnx_path(weights, output, output_dir), overwrite)
    file = open_onnx(weights) if from_onnx else None
    nms_overrides = resolve_nms_overrides(nms or nms == {} or options.nms_plugin, file)
    interface = Interface(input, raw_heads)
    include = resolve_formats(include, interface, file)
    builder, no_engine_because = _choose_builder(options, include, nms_overrides is not None)
    if from_onnx:
        _require_builder(no_engine_because)
    engine_path = destination.directory / get_engine_name(destination.stem.name, builder) if builder else None
    output_names = [] if from_onnx else [destination.onnx_path.name]
    output_names += [engine_path.name, f"{engine_path.name}.json"] if engine_path else []
    destination.check_outputs(output_names, include)
    files: dict[str, bytes] = {}
    image_paths = [] if source is None else sample_evenly(find_images(source).images, MAX_USER_IMAGES)

    if file:
        manifest = load_or_infer_manifest(file, imgsz)
        check_onnx_option_conflicts(file, manifest, batch_size, dynamic, fp16, int8, opset, end2end)
        shape = (batch_size or manifest.batch_size, *file.resolve_input_size(imgsz or manifest.imgsz))
        onnx_path, onnx_sha256, notes = weights, hash_file(weights), []
        model = file.full_model.SerializeToString()
        engine_source = EngineSource(
            model, onnx_sha256, file.input.name, manifest, make_onnx_predictor(file), "onnxruntime", image_paths
        )
        dynamic_axes = file.batch is None, file.size is None
    else:
        if importlib.util.find_spec("torch") is None:
            raise InputError("reading a checkpoint needs PyTorch. Install it with: pip install torch")
        from exporter.export.convert import convert_checkpoint

        conversion = convert_checkpoint(
            weights,
            imgsz=imgsz,
            batch_size=batch_size or 1,
            dynamic=dynamic,
            precision="int8" if int8 else "fp16" if fp16 else "fp32",
            opset=opset or (INT8_OPSET if int8 else DEFAULT_OPSET),
            int8=int8,
            device=options.device,
            nms_overrides=nms_overrides,
            end2end=end2end,
            interface=interface,
            images=image_paths,
            progress=progress,
            trust_repo=None if trust_repo is None else Path(trust_repo),
        )
        model, manifest, notes = embed_onnx_checksum(conversion.model), conversion.manifest, conversion.notes
        shape, dynamic_axes = (manifest.batch_size, *manifest.imgsz), (dynamic, dynamic)
        onnx_path, onnx_sha256 = destination.onnx_path, hash_bytes(model)
        engine_source = EngineSource(model, onnx_sha256, INPUT, manifest, conversion.outputs, "pytorch", image_paths)
        files[onnx_path.name] = model

    if "deepstream" in include and not manifest.outputs.has_only_boxes:
        raise InputError(
            f"--include deepstream is for detectors, and the task of {weights} is {manifest.task}: DeepStream's YOLO "
            "parser reads only boxes, scores and classes. --include triton serves every task"
        )
    profile = options.resolve_profile(
        shape, manifest.head.max_stride, free_batch=dynamic_axes[0], free_size=dynamic_axes[1]
    )
    try:
        if "engine" in include:
            _require_builder(no_engine_because)
        if builder and engine_path:
            files[engine_path.name], engine_manifest = make_engine(
                engine_source, engine_path, profile, builder, options, progress
            )
            files[f"{engine_path.name}.json"] = embed_json_checksum(engine_manifest.to_json().encode())
            manifest = replace(manifest, engine=engine_manifest.engine)
    except ExporterError as error:
        if from_onnx:
            raise
        changes = destination.publish_outputs(files, [], manifest, onnx_sha256)
        lines = [str(error), f"No engine was written. The verified ONNX file was: {onnx_path}"]
        lines += [f"Replaced {text}" for text in changes.replaced] + [f"Removed {text}" for text in changes.removed]
        raise type(error)("\n".join(lines + changes.notes)) from error
    bundles = make_bundles(include, destination.stem, model, manifest, shape, engine_path, files, progress)
    bundles += make_handover_bundles(include, onnx_path, destination.stem, model, image_paths)
    changes = destination.publish_outputs(files, bundles, manifest, onnx_sha256)
    notes += changes.notes
    return ExportReport(
        onnx_path, manifest, engine_path, no_engine_because, notes, bundles, changes.replaced, changes.removed
    )


def _choose_builder(options: EngineOptions, include: Collection[str], nms: bool) -> tuple[Builder | None, str | None]:
    """Return the builder, or the reason that there is none. Both are None if `include` has no engine."""
    if include and "engine" not in include:
        return None, None
    try:
        return choose_builder(options, nms), None
    except NoBuilderError as error:
        return None, str(error)


def _require_builder(no_engine_because: str | None) -> None:
    if no_engine_because:
        raise InputError(f"cannot build an engine:\n{no_engine_because}")
