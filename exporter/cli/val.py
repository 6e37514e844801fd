"""yolo-val."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from exporter import __version__
from exporter.cli.command import Command, configure_image_libraries, show_progress_bar
from exporter.cli.options import add_backend_options, make_imgsz_option, make_output_options, overwrite_option
from exporter.cli.upstream_flags import VAL_FLAGS


@click.command(
    "yolo-val", cls=Command, replaced_flags=VAL_FLAGS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.argument("models", nargs=-1, metavar="MODEL...")
@click.option("--weights", metavar="MODEL", help="The first model, as in val.py.")
@click.option("--data", required=True, type=Path, metavar="PATH", help="A data.yaml, COCO JSON, or class directories.")
@click.option("--split", "--task", type=click.Choice(["train", "val", "test"]), default="val", help="[default: val]")
@click.option("--baseline", metavar="MODEL|VAL.JSON", help="Fail if a model is worse than this.")
@click.option("--max-map-drop", type=float, metavar="POINTS", help="From the baseline.  [default: 0.2]")
@click.option("--max-class-drop", type=float, metavar="POINTS", help="The same for each class.  [default: 5]")
@click.option(
    "--min-map", type=float, metavar="POINTS", help="Fail below this mAP50-95 or top-1 accuracy, from 0 to 100."
)
@click.option("--min-class-map", type=float, metavar="POINTS", help="The same for each class.")
@click.option("--conf-thres", "--conf", type=float, help="[default: 0.001]")
@click.option("--iou-thres", "--iou", type=float, help="For NMS.  [default: 0.6]")
@click.option("--max-det", type=int, help="[default: 300]")
@click.option("--single-cls", is_flag=True, help="Count all classes as one.")
@click.option("--tile", is_flag=True, help="Also run a large image in tiles, as yolo-run --tile does.")
@make_imgsz_option("Input size for a checkpoint or a dynamic model.  [default: the model's own]")
@add_backend_options
@click.option("--save-json", is_flag=True, help="Write the detections as COCO results.")
@make_output_options("val", "For the reports.  [default: runs/val/expN]")
@overwrite_option
@click.option("--verbose", is_flag=True, help="Print every class of every model.")
@click.version_option(__version__)
def main(
    models: tuple[str, ...],
    weights: str | None,
    output_dir: Path | None,
    verbose: bool,
    **settings: Any,
) -> None:
    """Measure the accuracy of models, compare them, and exit with 1 if one misses a requirement."""
    if not (models := (weights, *models) if weights else models):
        raise click.UsageError("Give a MODEL: an .onnx, .engine or .pt file, or a Triton URL")
    if not settings["baseline"] and (settings["max_map_drop"], settings["max_class_drop"]) != (None, None):
        raise click.UsageError("--max-map-drop and --max-class-drop need --baseline")
    configure_image_libraries()
    from exporter.system.atomic_write import create_run_directory
    from exporter.validation import Requirements, validate_models
    from exporter.validation.formats import to_terminal

    values = {field.name: settings.pop(field.name) for field in fields(Requirements)}
    requirements = Requirements(**{key: value for key, value in values.items() if value is not None})
    with create_run_directory("val", output_dir) as directory, show_progress_bar() as progress:
        report = validate_models(models, requirements=requirements, output_dir=directory, progress=progress, **settings)
    click.echo(f"{to_terminal(report, verbose=verbose)}\nReport: {directory / 'val.html'}, also as .json, .xml and .md")
    if not report.passed:
        raise SystemExit(1)
