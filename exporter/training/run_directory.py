"""A run's directory: choosing it, locking it, and checking the files that are already in it."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from exporter.data.images import PathLike
from exporter.errors import ExporterError, InputError
from exporter.system.atomic_write import create_directory, create_run_directory, remove_leftovers
from exporter.system.locks import hold_lock_file
from exporter.system.ownership import check_replaceable, hash_file
from exporter.training.process_group import ProcessGroup
from exporter.training.results import RESULTS_PNG, to_csv
from exporter.training.settings import Settings
from exporter.training.state import BEST_CHECKPOINT, LAST_CHECKPOINT, RUN_FILES, RunState, is_own_checkpoint

_LOCK_NAME = ".yolo-train.lock"


@contextlib.contextmanager
def open_new_directory(
    output_dir: PathLike | None, settings: Settings, process_group: ProcessGroup, *, overwrite: bool
) -> Iterator[Path]:
    """Choose and lock the directory on rank 0, and yield its path on every rank."""

    def check_files(directory: Path) -> None:
        if not overwrite and any((directory / name).exists() for name in (BEST_CHECKPOINT, LAST_CHECKPOINT)):
            raise InputError(
                f"{directory} already holds a run. Continue it with --resume, choose another --output-dir, "
                "or replace it with --overwrite"
            )
        paths = [*(directory / name for name in RUN_FILES), *_list_epoch_checkpoints(directory, settings, 1)]
        check_replaceable(paths, lambda path: False, overwrite=overwrite)

    with create_run_directory("train", output_dir if process_group.is_main_process else "") as local_directory:
        directory = process_group.broadcast_value(local_directory)
        with _lock_directory(directory, process_group, check_files):
            yield directory


def open_resumed_directory(
    checkpoint: Path, run: RunState, process_group: ProcessGroup, *, overwrite: bool
) -> contextlib.AbstractContextManager[None]:
    """Lock the directory of `checkpoint`, whose run files must be those that `run` wrote."""

    def is_owned(path: Path) -> bool:
        if path.name == LAST_CHECKPOINT:
            return path == checkpoint or hash_file(path) == hash_file(checkpoint)
        if path.name == BEST_CHECKPOINT:
            if run.best_sha256:
                return hash_file(path) == run.best_sha256
            return run.best is not None and is_own_checkpoint(path)
        if path.name == RESULTS_PNG:  # only a finished run writes it
            return False
        # results.csv is renamed before last.pt, so a killed run can leave it one epoch ahead.
        next_row = rb"(%d(,[-+.e\d]*){7}\n)?" % (len(run.history) + 1)
        return re.fullmatch(re.escape(to_csv(run.history)) + next_row, path.read_bytes()) is not None

    def check_files(directory: Path) -> None:
        names = () if run.finished else RUN_FILES
        check_replaceable([directory / name for name in names], is_owned, overwrite=overwrite)
        later_paths = _list_epoch_checkpoints(
            directory, run.settings, len(run.history) + 2
        )  # the next may be this run's
        check_replaceable(later_paths, lambda path: False, overwrite=overwrite)

    return _lock_directory(checkpoint.parent, process_group, check_files)


def _list_epoch_checkpoints(directory: Path, settings: Settings, first_epoch: int) -> list[Path]:
    names = (settings.get_epoch_checkpoint_name(epoch) for epoch in range(first_epoch, settings.epochs + 1))
    return [directory / name for name in names if name] if settings.save_period > 0 else []


@contextlib.contextmanager
def _lock_directory(
    directory: Path, process_group: ProcessGroup, check_files: Callable[[Path], None]
) -> Iterator[None]:
    """Take the lock and call `check_files` on rank 0. An error there is raised on every rank."""
    with contextlib.ExitStack() as stack:
        lock_error = None
        if process_group.is_main_process:
            try:
                stack.enter_context(create_directory(directory))
                message = f"another training is writing to {directory}. Choose another --output-dir"
                stack.enter_context(hold_lock_file(directory / _LOCK_NAME, message))
                check_files(directory)
                remove_leftovers(directory)
            except ExporterError as error:
                lock_error = error
        if lock_error := process_group.broadcast_value(lock_error):
            raise lock_error
        yield
