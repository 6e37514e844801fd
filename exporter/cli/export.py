"""yolo-export."""

import re
from pathlib import Path
from typing import Any

import click

from exporter import __version__
from exporter.cli.command import Command, show_progress_bar
from exporter.cli.options import (
    make_imgsz_option,
    overwrite_option,
    threads_option,
    trust_repo_option,
)
from exporter.cli.upstream_flags import EXPORT_FLAGS

_DEMO_RESULTS_DIRECTORY = "found"


def _prepare_demo(source: tuple[str, ...], settings: dict[str, Any]) -> tuple[Path, tuple[str, ...]]:
    """Check the demo's outputs, set `output_dir` in `settings` and unpack it. Return its weights and its source."""
    from exporter.data.images import find_images
    from exporter.demo import WEIGHTS
    from exporter.demo.dataset import unpack_demo
    from exporter.export.destination import Destination, resolve_onnx_path
    from exporter.runtime.outputs import check_recorded_images

    output, overwrite = settings["output"], settings["overwrite"]
    directory = settings["output_dir"] = settings["output_dir"] or (output.parent if output else Path("out"))
    onnx_path = resolve_onnx_path(WEIGHTS, output, directory)
    Destination(onnx_path, overwrite).check_outputs([onnx_path.name], settings["include"])
    weights, demo_images = unpack_demo(directory / "demo-data", overwrite=overwrite)
    source = source or (str(demo_images),)
    check_recorded_images(find_images(source).images, weights.with_name(_DEMO_RESULTS_DIRECTORY), overwrite=overwrite)
    return weights, source


def _parse_shape(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+)x(?:3x)?(\d+)x(\d+)", text):
        return tuple(map(int, match.groups()))
    raise click.BadParameter("write it as batch x 3 x height x width, such as 1x3x640x640")


@click.command(
    "yolo-export", cls=Command, replaced_flags=EXPORT_FLAGS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option("--weights", type=Path, metavar="FILE", help="A .pt checkpoint, or an .onnx file.")
@click.option("--demo", is_flag=True, help="Or export and run a small built-in model; by default in out/.")
@trust_repo_option
@make_imgsz_option("Input size.  [default: the training size, else 640]")
@click.option("--batch-size", "--batch", type=int, help="Images per batch.  [default: 1]")
@click.option("--dynamic", is_flag=True, help="Accept any batch size, height and width.")
@click.option("--fp16", "--half", is_flag=True, help="FP16 network; inputs, outputs and decode stay FP32.")
@click.option("--int8", is_flag=True, help="INT8 network, calibrated on --calib or --data; the rest is FP16.")
@click.option("--calib", multiple=True, metavar="SRC...", help="For --int8: images, folders or patterns.")
@click.option("--data", type=Path, metavar="FILE", help="For --int8: a data.yaml, whose train split is used.")
@click.option("--max-lost", type=float, metavar="SHARE", help="Of detections, for --int8.  [default: 0.07 unlabelled]")
@click.option("--max-map-drop", type=float, metavar="POINTS", help="For --int8 with --data.  [default: 0.5]")
@click.option("--qat-steps", type=int, metavar="N", help="For --int8: fine-tune on the float model's outputs.")
@click.option("--opset", type=int, help="ONNX opset, 11 or later.  [default: 17; 19 for --int8]")
@click.option("--nms", is_flag=True, help="End the model in NMS: num_dets, det_boxes, det_scores, det_classes.")
@click.option("--nms-plugin", is_flag=True, help="Like --nms, but the engine has no limit of 5,000 candidates.")
@click.option("--end2end", is_flag=True, help="YOLOv10 and YOLO26: export the one-to-one branch, which needs no NMS.")
@click.option(
    "--input", type=click.Choice(["float32", "uint8"]), default="float32", help="uint8 takes BGR, channels last."
)
@click.option("--raw-heads", is_flag=True, help="Leave the decode out, for an NPU's compiler.")
@click.option("--conf-thres", type=float, help="For --nms.  [default: 0.25]")
@click.option("--iou-thres", type=float, help="For --nms.  [default: 0.45; anchor-free 0.7]")
@click.option("--max-det", "--topk-all", type=int, help="For --nms.  [default: 1000; anchor-free 300]")
@click.option("--agnostic-nms", is_flag=True, default=None, help="For --nms.")
@click.option("--simplify", is_flag=True, expose_value=False, help="Upstream's flag. The graph is always simplified.")
@click.option(
    "--include",
    multiple=True,
    metavar="FORMAT...",
    help="onnx, engine, openvino, triton, deepstream, sample.  [default: onnx, and engine if possible]",
)
@click.option("--source", multiple=True, metavar="SRC...", help="Images, folders or patterns to verify on too.")
@click.option("--output", type=Path, metavar="FILE.onnx", help="The ONNX file; other outputs are named after it.")
@click.option("--output-dir", type=Path, metavar="DIR", help="[default: beside the weights]")
@overwrite_option
@click.option("--device", metavar="cpu|N", help="The GPU to build the engine for.  [default: the first]")
@click.option("--min-shape", callback=_parse_shape, metavar="Bx3xHxW", help="Smallest input of a dynamic engine.")
@click.option("--opt-shape", callback=_parse_shape, metavar="Bx3xHxW", help="The input it is tuned for.")
@click.option("--max-shape", callback=_parse_shape, metavar="Bx3xHxW", help="Its largest input.")
@click.option("--workspace", type=click.FloatRange(0, min_open=True), metavar="GIB", help="Limit scratch GPU memory.")
@click.option("--version-compatible", is_flag=True, help="Let later TensorRT releases load the engine.")
@click.option("--hardware-compatible", is_flag=True, help="Let any Ampere or later GPU run the engine.")
@click.option("--timing-cache", "--cache", type=Path, metavar="FILE", help="[default: in the user's cache directory]")
@threads_option
@click.version_option(__version__)
def main(weights: Path | None, demo: bool, source: tuple[str, ...], **settings: Any) -> None:
    """Export a YOLO checkpoint to a verified ONNX file and a TensorRT engine.

    Given an .onnx file, build its engine on this machine; that needs no PyTorch.
    """
    if demo == bool(weights):
        raise click.UsageError("Give --weights, or try --demo")
    from exporter.cli.export_summary import format_demo_summary, format_summary
    from exporter.export import EngineOptions, Int8, Nms, export

    engine = {name: settings.pop(name) for name in EngineOptions.__dataclass_fields__}
    if limits := {name: value for name in Nms.__dataclass_fields__ if (value := settings.pop(name)) is not None}:
        if not settings["nms"] and not engine["nms_plugin"]:
            raise click.UsageError(f"--{min(limits).replace('_', '-')} needs --nms. Otherwise give it to yolo-run")
        settings["nms"] = limits
    if weights is None:
        weights, source = _prepare_demo(source, settings)
    int8_settings = {
        name: value for name in Int8.__dataclass_fields__ if (value := settings.pop(name)) not in (None, ())
    }
    if settings["int8"]:
        if demo and "data" not in int8_settings:
            int8_settings.setdefault("calib", source)
        settings["int8"] = Int8(**int8_settings)
    elif unused := int8_settings.keys() - {"data"}:  # upstream's export.py takes --data with any format
        raise click.UsageError(f"--{min(unused).replace('_', '-')} needs --int8")
    else:
        settings["int8"] = None
    with show_progress_bar() as show:
        report = export(weights, source=source or None, engine=EngineOptions(**engine), progress=show, **settings)
    lines = format_summary(report, weights, engine)
    if demo:
        from exporter.runtime import Detector, run

        run_report = run(
            Detector(report.runnable),
            source,
            output_dir=weights.with_name(_DEMO_RESULTS_DIRECTORY),
            overwrite=settings["overwrite"],
        )
        lines = [
            *(line for line in lines if line[0] != "Next"),
            *format_demo_summary(report.runnable, weights, run_report),
        ]
    for label, text in lines:
        click.echo(f"{label:<11}{text}")
