"""The Python API of yolo-train."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from exporter.core.progress import Progress, ignore_progress
from exporter.core.shape_limits import check_host_memory, check_model_shape
from exporter.data.dataset import Dataset, load_dataset
from exporter.data.images import PathLike
from exporter.errors import InputError
from exporter.evaluation.metrics import Accuracy
from exporter.model.checkpoint import Checkpoint
from exporter.system.atomic_write import write_atomically
from exporter.training.image_cache import ImageCache
from exporter.training.initial_model import DEFAULT_ARCHITECTURE, create_initial_model
from exporter.training.loop import run_epochs
from exporter.training.process_group import ProcessGroup, join_process_group
from exporter.training.recipe import get_training_recipe
from exporter.training.results import RESULTS_PNG, Epoch, to_png
from exporter.training.run_directory import open_new_directory, open_resumed_directory
from exporter.training.settings import Settings
from exporter.training.state import RunState, find_last_checkpoint, read_last_checkpoint
from exporter.training.trainer import Trainer
from exporter.training.validate import validate_network

_MAX_GPU_WORKERS = 8


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """The device, resource limits and callbacks of a run. They are not stored in last.pt."""

    device: str | None = None
    workers: int | None = None
    """Number of data loader processes. The default is 0 on a CPU and up to 8 on a GPU."""
    cache_gb: float = 2.0
    """Memory limit for decoded images, per training process."""
    progress: Progress = ignore_progress
    on_message: Callable[[str, str], None] = lambda topic, text: None
    on_epoch: Callable[[Epoch], None] = lambda epoch: None


@dataclass(frozen=True)
class TrainReport:
    folder: Path
    names: tuple[str, ...]
    history: list[Epoch]
    best_epoch: int
    best: Accuracy
    failures: list[str] = field(default_factory=list)
    """One message for each image that could not be read and was skipped."""


def train(
    data: PathLike,
    settings: Settings | None = None,
    *,
    output_dir: PathLike | None = None,
    machine: ExecutionOptions | None = None,
    overwrite: bool = False,
) -> TrainReport | None:
    """Train on a data.yaml. Under torchrun, only rank 0 returns a report.

    `overwrite` replaces the checkpoints and results that are already in `output_dir`, once the first epoch is done.
    """
    machine, settings = machine or ExecutionOptions(), settings or Settings()
    with (
        join_process_group(machine.device) as process_group,
        open_new_directory(output_dir, settings, process_group, overwrite=overwrite) as directory,
    ):
        return _run_training(RunState(str(Path(data).absolute()), settings), None, directory, process_group, machine)


def resume(
    last: PathLike | None = None,
    *,
    data: PathLike | None = None,
    machine: ExecutionOptions | None = None,
    overwrite: bool = False,
    **expected: Any,
) -> TrainReport | None:
    """Resume the run whose last.pt or directory is `last`. `data` is the dataset's new path, if it has moved.

    `expected` are settings that the run must have been started with. `overwrite` replaces run files that were edited.
    """
    machine, path = machine or ExecutionOptions(), find_last_checkpoint(None if last is None else Path(last))
    model, run, trainer_state = read_last_checkpoint(path)
    if "hyp" in expected:
        given_settings = replace(run.settings, hyp=expected["hyp"])  # its optimizer is set, so no image count applies
        expected["hyp"] = get_training_recipe(model.head).apply_defaults(given_settings, len(model.names), 0).hyp
    for name, value in expected.items():
        if getattr(run.settings, name) != (os.fspath(value) if isinstance(value, os.PathLike) else value):
            raise InputError(f"a resumed run keeps its settings: {name} was {getattr(run.settings, name)}, got {value}")
    with (
        join_process_group(machine.device) as process_group,
        open_resumed_directory(path, run, process_group, overwrite=overwrite),
    ):
        run.data = run.data if data is None else str(Path(data).absolute())
        return _run_training(run, (model, trainer_state), path.parent, process_group, machine)


def _run_training(
    run: RunState,
    resumed: tuple[Checkpoint, dict[str, Any]] | None,
    directory: Path,
    process_group: ProcessGroup,
    machine: ExecutionOptions,
) -> TrainReport | None:
    settings, was_finished = run.settings, bool(resumed) and run.finished
    if not process_group.is_main_process:
        machine = ExecutionOptions(workers=machine.workers, cache_gb=machine.cache_gb)
    if settings.batch_size % process_group.size:
        raise InputError(
            f"batch_size must be a multiple of the {process_group.size} processes, got {settings.batch_size}"
        )
    training, validation = _load_datasets(run, machine)
    model, has_same_classes = (resumed[0], False) if resumed else create_initial_model(settings, training.names)
    recipe = get_training_recipe(model.head)
    settings = run.settings = recipe.apply_defaults(settings, len(model.names), len(training.samples))
    if not resumed:
        model = replace(model, loss=recipe.get_loss_settings(settings.hyp, model.head, model.imgsz[0]))
    shape = (min(settings.batch_size // process_group.size, len(training.samples)), *model.imgsz)
    check_model_shape(model.head, shape)
    if process_group.device.type == "cpu":
        check_host_memory(model.head, shape)
    cache_bytes = int(machine.cache_gb * 1e9)
    image_caches = (
        ImageCache(training.samples, model.imgsz[0], cache_bytes * 3 // 4, machine.progress),
        ImageCache(
            validation.samples if process_group.is_main_process else [],
            model.imgsz[0],
            cache_bytes // 4,
            machine.progress,
        ),
    )
    split_names = ("train", "val") if process_group.is_main_process else ("train",)
    for name, split in zip(split_names, image_caches, strict=False):
        for failure in split.failures:
            machine.on_message("Left out", failure)
        if not (label_count := sum(len(sample.labels) for sample in split.samples)):
            raise InputError(f"{run.data}: the {name} split has no readable image with a label")
        machine.on_message(name.title(), f"{len(split)} images, {label_count} labels")
    if has_same_classes and process_group.is_main_process:
        start = validate_network(
            model.network.to(process_group.device), model.head, image_caches[1], shape[0], machine.progress
        )
        machine.on_message("Start", f"{settings.weights}: mAP50 {start.map50:.3f}, mAP50-95 {start.map50_95:.3f}")
    if (
        not resumed
        and not settings.noautoanchor
        and (
            fitted := recipe.fit_head(
                model.head, image_caches[0].get_label_sizes(), settings.hyp.anchor_t, settings.seed
            )
        )
    ):
        head, anchor_summary = fitted
        model = replace(model, head=process_group.broadcast_value(head))
        machine.on_message("Anchors", anchor_summary)

    trainer = Trainer(model, settings, process_group)
    if resumed:
        trainer.load_state(resumed[1])
    machine.on_message("Model", _describe_model(run, model, trainer, process_group))
    workers = machine.workers if machine.workers is not None else _get_default_worker_count(process_group)
    for epoch in run_epochs(run, model, trainer, image_caches, directory, process_group, workers, machine.progress):
        machine.on_epoch(epoch)
    if not process_group.is_main_process or run.best is None:
        return None
    if not (was_finished and (directory / RESULTS_PNG).exists()):
        write_atomically(directory, {RESULTS_PNG: to_png(run.history)})
    failures = image_caches[0].failures + image_caches[1].failures
    return TrainReport(directory, model.names, run.history, run.best_epoch, run.best, failures)


def _load_datasets(run: RunState, machine: ExecutionOptions) -> tuple[Dataset, Dataset]:
    if run.data.lower().endswith(".json"):
        raise InputError(f"data must be a data.yaml, got {run.data}. Its `train:` and `val:` may name COCO JSON files")
    training = load_dataset(run.data, "train")
    validation = load_dataset(run.data, "val", names=training.names)
    if run.settings.single_cls:
        training, validation = training.merge_classes(), validation.merge_classes()
    for note in dict.fromkeys(training.notes + validation.notes):
        machine.on_message("Data", note)
    fingerprint = training.compute_fingerprint() + validation.compute_fingerprint()
    if run.fingerprint not in ("", fingerprint):
        raise InputError(
            f"the images or labels of {run.data} have changed since this run started. Start a new run with --weights"
        )
    run.fingerprint = fingerprint
    return training, validation


def _get_default_worker_count(process_group: ProcessGroup) -> int:
    if process_group.device.type != "cuda":
        return 0
    return min(_MAX_GPU_WORKERS, (os.cpu_count() or 1) // process_group.size)


def _describe_model(run: RunState, model: Checkpoint, trainer: Trainer, process_group: ProcessGroup) -> str:
    source = run.settings.weights or f"{run.settings.cfg or DEFAULT_ARCHITECTURE} from scratch"
    source += f", resumed after epoch {len(run.history)}" if run.history else ""
    optimizer = f"{run.settings.optimizer} from lr0={run.settings.hyp.lr0:.3g}"
    precision = f"mixed {str(trainer.dtype).removeprefix('torch.')}" if trainer.dtype else "FP32"
    device = f"{process_group.size} x {process_group.device.type}" if process_group.size > 1 else process_group.device
    return f"{source}: {len(model.names)} classes at {model.imgsz[0]} px, {precision} on {device}, {optimizer}"
