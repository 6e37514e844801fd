"""Validation of an export's options, before any work is done."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from exporter.core.boxes import Size
from exporter.core.manifest import Manifest
from exporter.core.nms import Thresholds
from exporter.core.output_spec import Nms
from exporter.core.shape_limits import check_input_shape
from exporter.errors import InputError
from exporter.export.int8.options import INT8_OPSET, Int8
from exporter.export.interface import Interface
from exporter.graph.onnx_file import OnnxFile
from exporter.serving.bundles import TARGETS, check_targets

MIN_OPSET = 11
NmsRequest = Nms | Mapping[str, Any] | bool


def check_request(
    weights: Path,
    imgsz: int | Size | None,
    batch_size: int | None,
    int8: Int8 | None,
    opset: int | None,
    include: Collection[str],
    from_onnx: bool,
) -> None:
    if not weights.is_file():
        raise InputError(
            f"{weights}: {'this is a directory, not a checkpoint' if weights.is_dir() else 'no such file'}"
        )
    if unknown := set(include) - {"onnx", "engine", *TARGETS}:
        formats = ", ".join(("onnx", "engine", *TARGETS))
        raise InputError(f"cannot export to {', '.join(sorted(unknown))}: the formats are {formats}")
    if from_onnx and set(include) == {"onnx"}:
        raise InputError(f"{weights} is already ONNX; only an engine, or files for serving, can be made from it")
    check_targets(include)
    check_input_shape(imgsz, batch_size)
    if opset is not None and not MIN_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"opset {opset} is not supported: use {MIN_OPSET} to {onnx.defs.onnx_opset_version()}")
    if int8 and opset is not None and opset < INT8_OPSET:
        raise InputError(f"INT8 needs opset {INT8_OPSET} or later, the first that quantizes FP16 tensors")


def resolve_formats(include: Collection[str], interface: Interface, file: OnnxFile | None) -> Collection[str]:
    """Return `include`, with no engine by default for a file that is meant for another runtime."""
    if file and interface.flags:
        raise InputError(f"{interface.flags} cannot be applied to {file.path}. Export from the checkpoint instead")
    if not (interface.flags or (file and file.manifest and file.manifest.has_custom_interface)):
        return include
    if formats := set(include or (["engine"] if file else [])) & {"engine", "triton", "deepstream"}:
        raise InputError(
            f"--include {min(formats)} needs a float input and the decode. Export without --input uint8 and --raw-heads"
        )
    return include or ("onnx",)


def resolve_nms_overrides(nms: NmsRequest, file: OnnxFile | None) -> dict[str, Any] | None:
    """Return the settings that replace the family's defaults, or None for no NMS. An ONNX file's cannot be changed."""
    overrides = None if nms is False else {} if nms is True else dict(vars(nms) if isinstance(nms, Nms) else nms)
    if unknown := (overrides or {}).keys() - vars(Nms()):
        raise InputError(f"nms has no setting {min(unknown)!r}, expected one of {', '.join(vars(Nms()))}")
    Thresholds.from_defaults(None, **overrides or {})  # which refuses values out of range
    if file is None:
        return overrides
    built_in = file.manifest.nms if file.manifest else None
    if overrides is not None and (built_in is None or replace(built_in, **overrides) != built_in):
        raise InputError(
            f"{file.path} was exported with {'another' if built_in else 'no'} NMS. Export from the checkpoint"
        )
    return vars(built_in) if built_in else None


def check_onnx_option_conflicts(
    file: OnnxFile,
    manifest: Manifest,
    batch_size: int | None,
    dynamic: bool,
    fp16: bool,
    int8: Int8 | None,
    opset: int | None,
    end2end: bool,
) -> None:
    """Raise `InputError` if an option asks for another precision or shape than `file` has."""
    conflicts = {
        "--fp16": fp16 and manifest.precision == "fp32",
        "--int8": int8 is not None,
        "--end2end": end2end and not manifest.ends_in_top_k,
        "--dynamic": dynamic and not manifest.dynamic,
        "--batch-size": batch_size and file.batch not in (None, batch_size),
        "--opset": opset not in (None, manifest.opset),
    }
    if flags := [flag for flag, conflict in conflicts.items() if conflict]:
        raise InputError(f"{' and '.join(flags)} cannot be applied to {file.path}. Export from the checkpoint instead")
