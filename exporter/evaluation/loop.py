"""The evaluation loop, for the parity gate, the INT8 budget and training's validation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from exporter.core.boxes import Image
from exporter.core.detections import Detections
from exporter.core.head import Head
from exporter.core.letterbox import Letterbox
from exporter.core.nms import VALIDATION
from exporter.core.output_spec import ImageOutput
from exporter.core.progress import Progress
from exporter.core.registry import TASKS
from exporter.data.labels import Sample
from exporter.errors import InputError
from exporter.system.threads import map_with_prefetch

ResultT = TypeVar("ResultT")


@dataclass(frozen=True, eq=False)
class Batch:
    """The images of a batch that could be read: at least one."""

    indices: list[int] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)


def evaluate_samples(
    samples: Sequence[Sample],
    read_image: Callable[[int], Image],
    evaluate_batch: Callable[[Batch], ResultT | InputError],
    progress: Progress,
    description: str,
    *,
    batch_size: int = 1,
    worker_count: int = 1,
    failures: list[str] | None = None,
) -> Iterator[ResultT]:
    """Yield the result of `evaluate_batch` for each batch of `samples`, in order. `read_image` takes an index.

    An unreadable image, or an error that `evaluate_batch` returns, is appended to `failures` and skipped. It is raised
    if `failures` is None, or if nothing could be evaluated.
    """

    def process_batch(start: int) -> list[ResultT | InputError]:
        batch, errors = Batch(), []
        for index in range(start, min(start + batch_size, len(samples))):
            try:
                batch.images.append(read_image(index))
                batch.indices.append(index)
                batch.samples.append(samples[index])
            except InputError as error:
                errors.append(error)
        return [*errors, evaluate_batch(batch)] if batch.samples else [*errors]

    starts, has_result = range(0, len(samples), batch_size), False
    batches = (
        map(process_batch, starts) if worker_count == 1 else map_with_prefetch(process_batch, starts, worker_count)
    )
    progress(description, 0, len(samples))
    for start, outcomes in zip(starts, batches, strict=True):
        for outcome in outcomes:
            if not isinstance(outcome, InputError):
                has_result = True
                yield outcome
            elif failures is None:
                raise outcome
            else:
                failures.append(str(outcome))
        progress(description, min(start + batch_size, len(samples)), len(samples))
    if failures and not has_result:
        raise InputError(f"no image could be compared: {failures[0]}")


def postprocess_for_map(output: ImageOutput, head: Head, letterbox: Letterbox) -> Detections:
    """Return the detections that mAP is measured on, in source pixels."""
    task = TASKS[head.task]
    detections = task.postprocess_output(output, head.output_spec, letterbox, VALIDATION, multi_label=True)
    return task.restore_detections(detections, letterbox)
