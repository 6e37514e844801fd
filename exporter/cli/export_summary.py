"""The summary of yolo-export: what was written, what was checked, and what was only built."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.core.boxes import format_shape
from exporter.core.error_text import format_with_limit
from exporter.core.manifest import Engine, Manifest, Quantization
from exporter.core.registry import TASKS
from exporter.evaluation.drift import LIMITS, find_tolerance_violations, get_engine_limits
from exporter.evaluation.tolerances import ROUND_TRIP_PIXELS
from exporter.export import ExportReport
from exporter.system.cuda_packages import LABELS

if TYPE_CHECKING:
    from exporter.runtime import RunReport


def format_summary(report: ExportReport, weights: Path, engine_flags: dict[str, Any]) -> list[tuple[str, str]]:
    manifest, from_onnx = report.manifest, report.onnx == weights
    shape = "dynamic shapes" if manifest.dynamic else format_shape((manifest.batch_size, *manifest.imgsz))
    origin = ", EMA weights" if manifest.checkpoint and manifest.checkpoint.weights == "ema" else ""
    kind = TASKS[manifest.task].summary_suffix
    classes = f"{manifest.head.num_classes} classes{kind}"
    properties = f"{manifest.precision.upper()}, {shape}, {classes}, opset {manifest.opset}{origin}"
    lines = [("ONNX", f"{report.onnx} ({properties})")]
    if manifest.fp32_layers:
        lines.append(
            ("", f"Kept in FP32, since their values are too large for FP16: {', '.join(manifest.fp32_layers)}")
        )
    if manifest.fp32_lead:
        lines.append(("", f"Kept in FP32, since FP16 was too inexact: model.0 to model.{manifest.fp32_lead - 1}"))
    if manifest.quantisation:
        lines += _format_quantization(manifest.quantisation)
    if nms := manifest.nms:
        limits = f"confidence {nms.conf_thres}, IoU {nms.iou_thres}, at most {nms.max_det} detections"
        lines.append(("", f"Ends in {'class-agnostic ' if nms.agnostic_nms else ''}NMS: {limits}"))
    if manifest.preprocessing.dtype == "uint8":
        lines.append(("", "It takes uint8 BGR images of batch x height x width x 3, and scales them itself"))
    if manifest.raw_outputs:
        lines.append(
            ("", f"It has no decode, and returns {len(manifest.raw_outputs)} tensors that its manifest describes")
        )
    elif manifest.ends_in_top_k:
        count = manifest.outputs.default_thresholds.max_det
        lines.append(("", f"The one-to-one branch: its output is the best {count} detections, and needs no NMS"))
    lines += _format_verification(manifest, from_onnx)
    if manifest.engine:
        lines += _format_engine(report.engine, manifest.engine, manifest, "ONNX Runtime" if from_onnx else "PyTorch")
    for bundle in report.bundles:
        lines += [(bundle.label, str(bundle.directory)), *(("", note) for note in bundle.notes)]
    lines += [("Replaced", text) for text in report.replaced]
    lines += [("Removed", text) for text in report.removed]
    lines += [("Note", note) for note in report.notes]
    if report.no_engine_because:
        causes = report.no_engine_because.splitlines()
        lines += [("" if index else "No engine", cause) for index, cause in enumerate(causes)]
        lines += [
            ("", "To finish, on the machine that will run it:"),
            ("", _format_build_command(report.onnx, engine_flags, needs_images=manifest.nms is not None)),
        ]
    lines.append(("Next", f"yolo-run {shlex.quote(str(report.runnable))} --source IMAGES"))
    return lines


def format_demo_summary(model: Path, weights: Path, run_report: "RunReport") -> list[tuple[str, str]]:
    gate = ["yolo-parity", "--weights", weights, "--model", model, "--data", weights.with_name("data.yaml")]
    return [
        (
            "Ran",
            f"{model} found {run_report.counts.total()} shapes in {run_report.processed} images: "
            f"see {run_report.output_dir}",
        ),
        ("Next", shlex.join(map(str, gate))),
    ]


def _format_quantization(record: Quantization) -> list[tuple[str, str]]:
    agreement, layers = record.held_out, sorted(record.layers, key=lambda layer: -layer.sensitivity)
    float_layers = [layer for layer in layers if not layer.int8]
    lost_limit = "no limit" if agreement.max_lost is None else f"limit {agreement.max_lost}"
    qat_text = f" and fine-tuned for {record.qat_steps} steps" if record.qat_steps else ""
    lines = [
        f"{record.int8_share:.1%} of the multiply-adds, calibrated on {record.calibration_images} images{qat_text}",
        f"On {agreement.images} held-out images, simulated on the CPU: "
        f"{agreement.lost} of {agreement.detections} detections lost ({lost_limit}), "
        f"{agreement.extra} extra",
    ]
    if agreement.map_fp32 is not None and agreement.map_int8 is not None:
        limit = math.inf if agreement.max_map_drop is None else agreement.max_map_drop
        drop = format_with_limit(agreement.map_fp32 - agreement.map_int8, limit, scale=100)
        lines.append(
            f"mAP50-95 there is {100 * agreement.map_int8:.2f}, against {100 * agreement.map_fp32:.2f} in FP32: "
            f"a drop of {drop}"
        )
    if float_layers:
        error = sum(layer.sensitivity for layer in float_layers)
        count = sum(len(layer.names) for layer in float_layers)
        lines.append(f"Kept in FP16 besides the head: {count} convolutions, which would cause {error:.0%} of the error")
    worst = ", ".join(f"{layer.names[0]} {layer.sensitivity:.0%}" for layer in layers[:3])
    lines.append(f"Most sensitive: {worst}. The manifest lists every layer")
    return [("" if index else "INT8", line) for index, line in enumerate(lines)]


def _format_verification(manifest: Manifest, from_onnx: bool) -> list[tuple[str, str]]:
    if manifest.verification is None:
        return [("Unchecked", "It runs and has a known output layout, but was not compared with PyTorch")]
    if from_onnx:
        return [("Checked", "On ONNX Runtime it still gives the answer that PyTorch gave at export")]
    verification = manifest.verification
    images = f"{verification.synthetic_images} synthetic images"
    images += f" and {verification.user_images} from files" if verification.user_images else ""
    shapes = ", ".join(map(format_shape, verification.shapes))
    simulation = ", also with FP16 rounding simulated" if manifest.precision != "fp32" else ""
    lines = [
        ("Checked", f"ONNX Runtime on the CPU against PyTorch{simulation}, on {images} at {shapes}"),
        ("", TASKS[manifest.task].format_drift(verification.drift, LIMITS[manifest.precision])),
    ]
    if find_tolerance_violations(verification.drift, LIMITS[manifest.precision]):
        lines.append(("", "The limits were widened to four times the network's own rounding error in PyTorch"))
    if verification.round_trip_px is not None:
        error = format_with_limit(verification.round_trip_px, ROUND_TRIP_PIXELS, " px")
        lines.append(("", f"Training targets come back through the graph's decode within {error}"))
    return lines


def _format_engine(path: Path | None, engine: Engine, manifest: Manifest, reference: str) -> list[tuple[str, str]]:
    rtx = engine.builder == "tensorrt-rtx"
    shapes = engine.profile.format_range()
    builder = f"{LABELS[engine.builder]} {engine.builder_version}"
    lines = [("Engine", f"{path} ({builder}; {engine.describe_target()}; {shapes})")]
    if engine.executed:
        layers = ", ".join(f"{len(names)} {precision}" for precision, names in engine.layers.items())
        lines.append(("", f"Run on the GPU against {reference}. {_format_engine_comparison(engine, manifest)}"))
        lines.append(("", f"Layers: {layers}. Its manifest, {path}.json, names them"))
    else:
        lines.append(("", f"Built only: it has not been run or checked. Its manifest is {path}.json"))
    if manifest.nms and not engine.nms_plugin:
        lines.append(
            ("", "TensorRT's NMS takes 5,000 candidates; if that is too few, num_dets is -2. See --nms-plugin")
        )
    if rtx:
        lines.append(("", "It loads only in TensorRT-RTX, not in TensorRT, trtexec, Triton or DeepStream"))
    return lines


def _format_engine_comparison(engine: Engine, manifest: Manifest) -> str:
    if engine.drift:
        return TASKS[manifest.task].format_drift(engine.drift, get_engine_limits(manifest))
    return f"It shows no rows, so {engine.detections_compared} confident detections were compared"


def _format_build_command(onnx: Path, engine_flags: dict[str, Any], *, needs_images: bool) -> str:
    arguments = ["yolo-export", "--weights", str(onnx), "--include", "engine"]
    for name, value in engine_flags.items():
        if value and name != "device":
            arguments.append("--" + name.replace("_", "-"))
            arguments += [] if value is True else [format_shape(value) if isinstance(value, tuple) else str(value)]
    if needs_images:
        arguments += ["--source", "IMAGES"]
    return shlex.join(arguments)
