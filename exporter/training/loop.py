"""The training loop."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import torch
from torch.utils.data import DataLoader

from exporter.core.progress import Progress
from exporter.errors import CheckError, InputError
from exporter.model.checkpoint import Checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.system.atomic_write import remove_files, write_atomically
from exporter.system.ownership import hash_bytes
from exporter.training.batches import BatchDataset
from exporter.training.image_cache import ImageCache
from exporter.training.process_group import ProcessGroup
from exporter.training.results import RESULTS_CSV, Epoch, to_csv
from exporter.training.schedule import get_schedule_state
from exporter.training.state import BEST_CHECKPOINT, LAST_CHECKPOINT, RUN_FILES, RunState
from exporter.training.trainer import Trainer
from exporter.training.validate import validate_network


def run_epochs(
    run: RunState,
    model: Checkpoint,
    trainer: Trainer,
    image_caches: tuple[ImageCache, ImageCache],
    directory: Path,
    process_group: ProcessGroup,
    worker_count: int,
    progress: Progress,
) -> Iterator[Epoch]:
    """Train until `run` is finished. Rank 0 yields each epoch after its files are written."""
    settings = run.settings
    batches = BatchDataset(
        image_caches[0], settings.hyp, settings.batch_size, settings.seed, process_group, settings.epochs
    )
    steps = range(len(run.history) * batches.steps_per_epoch, settings.epochs * batches.steps_per_epoch)
    on_gpu = process_group.device.type == "cuda"
    loader = DataLoader(
        batches,
        None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=on_gpu,
        worker_init_fn=_disable_opencv_threads,
    )
    batch_iterator = zip(steps, loader, strict=True)
    for epoch in range(len(run.history) + 1, settings.epochs + 1):
        if process_group.broadcast_value(run.finished):
            return
        start_time, losses, accumulated_count = time.perf_counter(), torch.zeros(3), 0
        for batch_index in range(batches.steps_per_epoch):
            progress(f"Epoch {epoch} of {settings.epochs}", batch_index, batches.steps_per_epoch)
            step, batch = next(batch_iterator)
            if isinstance(batch, InputError):
                raise batch
            schedule = get_schedule_state(step, batches.steps_per_epoch, settings)
            accumulated_count += 1
            # The last batch always updates, so no accumulated gradient carries over to the next epoch.
            if accumulated_count >= schedule.accumulation_steps or batch_index == batches.steps_per_epoch - 1:
                accumulated_count = 0
            step_losses = trainer.train_step(batch[0], batch[1], schedule, update=not accumulated_count)
            losses += step_losses.cpu() / batches.steps_per_epoch
            if not losses.isfinite().all():
                raise _make_divergence_error("loss", epoch, directory)
        if not process_group.broadcast_value(trainer.is_finite()):
            raise _make_divergence_error("weights", epoch, directory)
        if not process_group.is_main_process:
            continue

        ema_model, files, accuracy = replace(model, network=trainer.ema_network), {}, None
        if not settings.noval or epoch == settings.epochs:
            accuracy = validate_network(
                trainer.ema_network, model.head, image_caches[1], settings.batch_size // process_group.size, progress
            )
            if run.best is None or accuracy.fitness >= run.best.fitness:
                run.best, run.best_epoch, files[BEST_CHECKPOINT] = accuracy, epoch, serialize_checkpoint(ema_model)
                run.best_sha256 = hash_bytes(files[BEST_CHECKPOINT])
        terms = dict(zip(trainer.loss_names, losses.tolist(), strict=True))
        map50, map50_95 = (accuracy.map50, accuracy.map50_95) if accuracy else (None, None)
        run.history.append(
            Epoch(
                epoch=epoch,
                **terms,
                lr=schedule.lr,
                map50=map50,
                map50_95=map50_95,
                seconds=time.perf_counter() - start_time,
            )
        )
        if epoch_file_name := settings.get_epoch_checkpoint_name(epoch):
            files[epoch_file_name] = serialize_checkpoint(ema_model)
        files[RESULTS_CSV] = to_csv(run.history)
        # last.pt is renamed into place last: a run that is killed before then repeats the epoch.
        files[LAST_CHECKPOINT] = serialize_checkpoint(ema_model, run.to_dict(trainer.get_state()))
        write_atomically(directory, files)
        if epoch == 1:  # the remaining files of a run that `overwrite` replaces
            remove_files(directory, [directory / name for name in RUN_FILES if name not in files])
        yield run.history[-1]


def _disable_opencv_threads(worker_id: int) -> None:
    cv2.setNumThreads(0)


def _make_divergence_error(quantity: str, epoch: int, directory: Path) -> CheckError:
    checkpoint_status = f"{directory / LAST_CHECKPOINT} holds epoch {epoch - 1}" if epoch > 1 else "Nothing was saved"
    return CheckError(
        f"the {quantity} became NaN or infinite in epoch {epoch}. {checkpoint_status}. Try a lower lr0, or --no-amp"
    )
