"""Shared by the commands: options with several values, error handling, and the progress bar."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import click

from exporter.core.progress import Progress, ignore_progress
from exporter.data.urls import redact_credentials
from exporter.errors import ExporterError, InputError

_MODEL_SUFFIXES = (".onnx", ".pt", ".pth", ".engine", ".plan")
_INTERRUPTED_EXIT_CODE = 130
_PROGRESS_INTERVAL_SECONDS = 10


class Command(click.Command):
    """Reads `--imgsz 720 1280` as upstream does, and turns our errors into a message and an exit status."""

    def __init__(self, *args: Any, replaced_flags: Mapping[str, str] | None = None, **settings: Any) -> None:
        """`replaced_flags` has the advice for each flag of upstream's script that the command does not take."""
        super().__init__(*args, **settings)
        self._replaced_flags = replaced_flags or {}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for flag in (arg.partition("=")[0] for arg in args):
            if flag in self._replaced_flags:
                raise click.UsageError(f"{flag} does not apply: {self._replaced_flags[flag]}", ctx)
        repeatable = {name for param in self.params if param.multiple for name in param.opts}
        spelled_out: list[str] = []
        option = None
        for arg in args:
            if arg.startswith("-"):
                option = arg.partition("=")[0] if arg.partition("=")[0] in repeatable else None
            elif arg.lower().endswith(_MODEL_SUFFIXES):
                option = None
            elif option and spelled_out[-1] != option:
                spelled_out.append(option)
            spelled_out.append(arg)
        try:
            return super().parse_args(ctx, spelled_out)
        except click.UsageError as error:  # which may quote a misplaced URL
            message = error.format_message()
            for url in (match[0] for arg in args if (match := re.search(r"\w+://.*", arg))):
                message = message.replace(url, redact_credentials(url))
            raise error if message == error.format_message() else click.UsageError(message, ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
        try:
            return super().invoke(ctx)
        except ExporterError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            click.echo("Error: checkpoints need PyTorch. Install it with: pip install torch", err=True)
            ctx.exit(InputError.exit_code)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not re.search("can't allocate memory|out of memory", str(error)):
                raise
            click.echo("Error: out of memory. Use a smaller --batch-size or --imgsz", err=True)
            ctx.exit(InputError.exit_code)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED_EXIT_CODE)
        finally:
            signal.signal(signal.SIGTERM, previous)


def configure_image_libraries() -> None:
    """Prepare a command that processes images in parallel. Call this before NumPy and OpenCV are imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # these pools would compete with its threads
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # decoding errors are reported as InputError


@contextmanager
def reserve_stdout() -> Iterator[BinaryIO]:
    """Yield standard output. Whatever else prints to it, native libraries included, goes to standard error.

    The descriptor stays redirected, because C libraries flush their buffers at exit.
    """
    stream = sys.stdout.buffer
    if sys.stdout is sys.__stdout__:
        stream = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
    with contextlib.redirect_stdout(sys.stderr):
        yield stream


def create_progress_logger(interval: float) -> Progress:
    """Return a callback that prints a line to standard error, at most once in `interval` seconds."""
    start = last_time = time.monotonic()

    def log_progress(text: str, done: int, total: int | None) -> None:
        nonlocal last_time
        if (now := time.monotonic()) >= last_time + interval:
            last_time, count = now, f" {done} of {total}" if total else f" {done}" if done else ""
            click.echo(f"Progress   {text}{count}, after {now - start:.0f} s", err=True)

    return log_progress


@contextmanager
def show_progress_bar(redirect_stdout: bool = False) -> Iterator[Progress]:
    """Draw a progress bar on a terminal, or else log lines. With `redirect_stdout`, other output appears above it."""
    if os.environ.get("RANK", "0") != "0":
        yield ignore_progress
        return
    if not sys.stderr.isatty():
        yield create_progress_logger(_PROGRESS_INTERVAL_SECONDS)
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    bar = progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=redirect_stdout and sys.stdout.isatty(),
    )
    with bar:
        task = bar.add_task("Loading", total=None)
        yield lambda text, done, total: bar.update(task, description=text, completed=done, total=total)
