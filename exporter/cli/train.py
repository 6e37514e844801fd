"""yolo-train."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from exporter import __version__
from exporter.cli.command import Command, show_progress_bar
from exporter.cli.options import make_output_options, overwrite_option, threads_option
from exporter.cli.upstream_flags import TRAIN_FLAGS

if TYPE_CHECKING:
    from exporter.training.job import TrainReport
    from exporter.training.results import Epoch


@click.command(
    "yolo-train", cls=Command, replaced_flags=TRAIN_FLAGS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option("--data", type=Path, metavar="FILE", help="A data.yaml with train and val splits.")
@click.option("--weights", metavar="FILE", help="A checkpoint to fine-tune.")
@click.option(
    "--cfg", metavar="NAME", help="Or train yolov5n, s, m, l, x or n6 to x6 from scratch.  [default: yolov5s]"
)
@click.option("--width", type=float, help="Replace that architecture's width factor.")
@click.option("--imgsz", "--img", "--img-size", type=int, help="[default: the checkpoint's training size, else 640]")
@click.option("--epochs", type=int, help="[default: 100]")
@click.option("--batch-size", "--batch", type=int, help="Total over all processes.  [default: 16]")
@click.option("--hyp", type=Path, metavar="FILE", help="Hyperparameters, as upstream's hyp.*.yaml.")
@click.option("--optimizer", type=click.Choice(["SGD", "Adam", "AdamW"]), help="[default: SGD; anchor-free AdamW]")
@click.option("--cos-lr", is_flag=True, default=None, help="Use a cosine learning rate schedule, not a linear one.")
@click.option("--freeze", type=int, metavar="N", help="Freeze the first N blocks; 10 is the backbone.")
@click.option("--patience", type=int, metavar="N", help="Stop after N epochs without gain; 0 never.  [default: 100]")
@click.option("--noval", is_flag=True, default=None, help="Validate only the last epoch.")
@click.option("--noautoanchor", is_flag=True, default=None, help="Never refit the anchors.")
@click.option("--single-cls", is_flag=True, default=None, help="Train all classes as one.")
@click.option("--save-period", type=int, metavar="N", help="Also keep the weights of every Nth epoch, as epochN.pt.")
@click.option("--amp/--no-amp", default=None, help="Mixed precision.  [default: where the hardware has it]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--resume", "last", is_flag=False, flag_value="", metavar="[LAST.PT]", help="Resume an interrupted run.")
@make_output_options("train", "[default: runs/train/expN]")
@overwrite_option
@click.option("--device", metavar="cpu|N", help="[default: the first GPU if there is one]")
@click.option("--workers", type=click.IntRange(0), help="Loader processes.  [default: up to 8 with a GPU, else 0]")
@click.option("--cache-gb", type=click.FloatRange(0, 1e6), default=2.0, help="Memory for images.  [default: 2]")
@threads_option
@click.version_option(__version__)
def main(data: Path | None, last: str | None, output_dir: Path | None, overwrite: bool, **options: Any) -> None:
    """Train or fine-tune a detector. For several GPUs or machines: torchrun ... --no-python yolo-train ..."""
    if data is None and last is None:
        raise click.UsageError("Give --data, or --resume")
    if last and output_dir and output_dir.resolve() not in (Path(last).resolve(), Path(last).resolve().parent):
        raise click.UsageError(f"--output-dir {output_dir} is not the directory of --resume {last}: omit --output-dir")
    from exporter.training.job import ExecutionOptions, resume, train
    from exporter.training.memory import retain_freed_memory
    from exporter.training.settings import Settings, read_hyperparameters

    retain_freed_memory()
    execution_arguments = {name: options.pop(name) for name in ("device", "workers", "cache_gb")}
    setting_arguments = {name: value for name, value in options.items() if value not in (None, "")}
    if "hyp" in setting_arguments:
        setting_arguments["hyp"] = read_hyperparameters(setting_arguments["hyp"])
    with show_progress_bar(redirect_stdout=True) as progress:
        machine = ExecutionOptions(
            **execution_arguments, progress=progress, on_message=_print_message, on_epoch=_print_epoch
        )
        if last is None and data is not None:
            report = train(
                data, Settings(**setting_arguments), output_dir=output_dir, machine=machine, overwrite=overwrite
            )
        else:
            report = resume(last or output_dir, data=data, machine=machine, overwrite=overwrite, **setting_arguments)
    if report:
        _print_summary(report)


def _print_message(topic: str, text: str) -> None:
    print(f"{topic:<11}{text}", flush=True)


def _print_epoch(epoch: "Epoch") -> None:
    losses = "  ".join(f"{name.removesuffix('_loss')} {value:.4f}" for name, value in epoch.get_losses().items())
    accuracy = "" if epoch.map50 is None else f"  mAP50 {epoch.map50:.3f}  mAP50-95 {epoch.map50_95:.3f}"
    _print_message(f"Epoch {epoch.epoch}", f"{losses}{accuracy}  {epoch.seconds:.1f} s")


def _print_summary(report: "TrainReport") -> None:
    best = report.best
    _print_message(
        "Best",
        f"epoch {report.best_epoch} of {len(report.history)}: mAP50 {best.map50:.3f}, mAP50-95 {best.map50_95:.3f}",
    )
    for class_id, (map50, map50_95) in best.by_class.items():
        _print_message("", f"{map50:.3f}  {map50_95:.3f}  {report.names[class_id]}")
    _print_message("Saved", f"{report.folder}: best.pt, last.pt, results.csv, results.png")
    _print_message("Next", f"yolo-export --weights {shlex.quote(str(report.folder / 'best.pt'))} --fp16")
    if report.failures:
        click.echo(
            f"Error: {len(report.failures)} unreadable images were left out, such as {report.failures[0]}", err=True
        )
        raise SystemExit(1)
