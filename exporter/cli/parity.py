"""yolo-parity."""

import os
from pathlib import Path
from typing import Any

import click

from exporter import __version__
from exporter.cli.command import Command, show_progress_bar
from exporter.cli.options import (
    make_imgsz_option,
    make_output_options,
    overwrite_option,
    threads_option,
    trust_repo_option,
)


@click.command("yolo-parity", cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--weights", required=True, type=Path, metavar="FILE", help="The checkpoint.")
@click.option("--model", required=True, help="Its export: .onnx or .engine file, Triton URL or nvinfer config.")
@click.option("--data", type=Path, metavar="PATH", help="A data.yaml, a COCO JSON file, or a classifier's directory.")
@click.option("--split", "--task", type=click.Choice(["train", "val", "test"]), default="val", help="[default: val]")
@click.option("--source", multiple=True, metavar="SRC...", help="Or images, folders or patterns with no labels.")
@trust_repo_option
@make_imgsz_option("Input size for a dynamic model.  [default: the model's own]")
@click.option("--conf-thres", "--conf", type=float, help="As deployed.  [default: 0.25]")
@click.option("--iou-thres", "--iou", type=float, help="As deployed.  [default: 0.45; anchor-free 0.7]")
@click.option("--max-det", type=int, help="As deployed.  [default: 1000; anchor-free 300]")
@click.option("--agnostic-nms", is_flag=True, default=None, help="As deployed.")
@click.option("--tolerances", type=Path, metavar="FILE", help="A TOML file that overrides the precision's defaults.")
@make_output_options("parity", "For the reports.  [default: runs/parity/expN]")
@overwrite_option
@click.option("--device", metavar="cpu|N", help="For PyTorch and an engine.  [default: the first GPU, else the CPU]")
@click.option("--cache/--no-cache", default=True, help="Keep PyTorch's results for the next run.  [default: cache]")
@threads_option
@click.version_option(__version__)
def main(source: tuple[str, ...], output_dir: Path | None, **settings: Any) -> None:
    """Prove an export against its checkpoint, or name the stage where it goes wrong. Exits with 1 if it does."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # a file that fails to decode gets our message
    from exporter.parity.job import check_parity
    from exporter.parity.reports.text import to_terminal
    from exporter.system.atomic_write import create_run_directory
    from exporter.training.memory import retain_freed_memory

    retain_freed_memory()
    with create_run_directory("parity", output_dir) as output_directory, show_progress_bar() as show:
        verdict = check_parity(source=source or None, output_dir=output_directory, progress=show, **settings)
    click.echo(f"{to_terminal(verdict)}\nReport: {output_directory / 'parity.html'}, also as .json, .xml and .md")
    if not verdict.passed:
        raise SystemExit(1)
