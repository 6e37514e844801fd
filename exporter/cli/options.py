"""The options that several commands take."""

import itertools
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from exporter.system.threads import THREAD_LIMIT_VARIABLE

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def make_imgsz_option(help: str) -> Decorator:
    def to_size(ctx: click.Context, param: click.Parameter, sides: tuple[int, ...]) -> tuple[int, int] | None:
        if len(sides) > 2:
            raise click.BadParameter("give one number, or height and width")
        return (sides[0], sides[-1]) if sides else None

    names = ("--imgsz", "--img", "--img-size")
    return click.option(*names, type=click.IntRange(1), multiple=True, metavar="H [W]", callback=to_size, help=help)


def make_output_options(kind: str, help: str) -> Decorator:
    """Add --output-dir, and upstream's --project, --name and --exist-ok, which the command receives as `output_dir`."""

    def add_options(command: Callable[..., None]) -> Callable[..., None]:
        @click.option("--output-dir", type=Path, metavar="DIR", help=help)
        @click.option("--project", type=Path, metavar="DIR", help="With --name, another way to give --output-dir.")
        @click.option("--name", metavar="NAME", help="A number is appended if the directory exists.")
        @click.option("--exist-ok", is_flag=True, help="Append no number.")
        @wraps(command)
        def call_command(
            output_dir: Path | None, project: Path | None, name: str | None, exist_ok: bool, **settings: Any
        ) -> None:
            if output_dir and (project or name):
                raise click.UsageError("Give --output-dir, or --project and --name, not both")
            if project or name or (exist_ok and not output_dir):
                first = Path(project or Path("runs", kind), name or "exp")
                candidates = itertools.chain([first], (Path(f"{first}{number}") for number in itertools.count(2)))
                output_dir = next(path for path in candidates if exist_ok or not path.exists())
            command(output_dir=output_dir, **settings)

        return call_command

    return add_options


def _limit_threads(ctx: click.Context, param: click.Parameter, count: int | None) -> None:
    """The libraries read these variables when they are imported, and child processes inherit them."""
    if count:
        names = THREAD_LIMIT_VARIABLE, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"
        os.environ.update(dict.fromkeys(names, str(count)))


threads_option = click.option(
    "--threads",
    type=click.IntRange(1),
    callback=_limit_threads,
    expose_value=False,
    metavar="N",
    help="CPU cores to use.  [default: all]",
)
trust_repo_option = click.option(
    "--trust-repo", type=Path, metavar="DIR", help="For a fork: load the checkpoint by running this directory's code."
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Also replace files that this tool did not write, or that were edited since."
)


def add_backend_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that select how a `Detector` runs its model."""
    options = [
        click.option("--batch-size", "--batch", type=int, help="For a dynamic engine, or a .pt on a GPU."),
        click.option(
            "--backend", type=click.Choice(["auto", "tensorrt", "onnxruntime", "openvino", "torch"]), default="auto"
        ),
        click.option("--device", metavar="cpu|N", help="[default: the first GPU if it works, else the CPU]"),
        click.option("--threads", type=int, help="CPU cores to use.  [default: all]"),
    ]
    for option in reversed(options):
        command = option(command)
    return command
