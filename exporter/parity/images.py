"""Loading the gate's images and evaluating them in parallel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from exporter.core.boxes import Image, Size
from exporter.core.progress import Progress
from exporter.core.registry import TASKS
from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.images import PathLike, find_images, read_image
from exporter.data.labels import Sample
from exporter.errors import InputError
from exporter.evaluation.loop import Batch, evaluate_samples
from exporter.model.checkpoint import Checkpoint
from exporter.system.threads import count_available_cores

T = TypeVar("T")
FULL_COMPARISON_IMAGE_COUNT = 4
"""The number of images whose rows are all compared. For the other images, see `choose_rows`."""
_MAX_WORKERS = 8


@dataclass(frozen=True)
class ImageSet:
    samples: Sequence[Sample]
    read: Callable[[Sample], Image]
    labeled: bool

    def evaluate_batches(
        self,
        batch_size: int,
        evaluate: Callable[[Batch], T | InputError],
        accumulate: Callable[[T], None],
        progress: Progress,
    ) -> list[str]:
        """Run `evaluate` on threads, and `accumulate` on its results in order. Return the errors of skipped images."""

        def evaluate_batch(batch: Batch) -> T | InputError:
            torch.set_num_threads(max(1, count_available_cores() // _MAX_WORKERS))  # OpenMP counts per calling thread
            return evaluate(batch)

        failures: list[str] = []
        thread_count = torch.get_num_threads()
        try:
            for result in evaluate_samples(
                self.samples,
                lambda index: self.read(self.samples[index]),
                evaluate_batch,
                progress,
                "Comparing",
                batch_size=batch_size,
                worker_count=min(count_available_cores(), _MAX_WORKERS),
                failures=failures,
            ):
                accumulate(result)
        finally:
            torch.set_num_threads(thread_count)
        return failures


def load_images(
    data: PathLike | None, split: str, source: PathLike | Iterable[PathLike] | None, checkpoint: Checkpoint, size: Size
) -> tuple[ImageSet, list[str]]:
    """Return the images of `data` or `source`, or synthetic images if both are None, and notes for the report."""
    if data is not None and source is not None:
        raise InputError(f"give --data ({data}) for labeled images or --source for unlabeled images, not both")
    if data is not None:
        dataset = TASKS[checkpoint.head.task].load_dataset(
            Path(data), split, checkpoint.names, checkpoint.head.output_spec
        )
        if not any(len(sample.labels) for sample in dataset.samples):
            raise InputError(f"{data}: the {split} split has no labels. For unlabeled images, use --source")
        return ImageSet(dataset.samples, lambda sample: read_image(sample.image), labeled=True), dataset.notes
    if source is not None:
        files, notes = find_images(source), []
        if files.unsupported:
            notes.append(
                f"Skipped {len(files.unsupported)} files of unsupported formats, such as {files.unsupported[0]}"
            )
        samples = [Sample(path) for path in files.images]
        return ImageSet(samples, lambda sample: read_image(sample.image), labeled=False), notes
    index_by_path = {Path(f"synthetic image {index + 1}"): index for index in range(FULL_COMPARISON_IMAGE_COUNT)}
    images = ImageSet(
        [Sample(path) for path in index_by_path],
        lambda sample: make_synthetic_image(index_by_path[sample.image], size),
        labeled=False,
    )
    return images, ["No images were given, so synthetic ones were used"]
