"""Detecting a fork that changed a stock block's forward pass, from the fitness that training recorded."""

from collections.abc import Sequence

from exporter.core.boxes import Size
from exporter.core.registry import TASKS
from exporter.errors import InputError
from exporter.evaluation.metrics import Matches, compute_accuracy
from exporter.export.batch_norm_check import FORK_HINT
from exporter.model.checkpoint import Checkpoint

_MIN_RATIO = 0.2
"""Of the recorded fitness. Another split of the same data changes it far less."""
_MIN_RECORDED_FITNESS, _MIN_LABEL_COUNT, _MIN_IMAGE_COUNT = 0.15, 20, 5
_MAX_SIZE_RATIO = 2


def check_recorded_fitness(checkpoint: Checkpoint, matches: Sequence[Matches], size: Size) -> None:
    """Raise `InputError` if the checkpoint's `matches`, at input `size`, are far below its recorded fitness."""
    recorded = checkpoint.fitness
    label_count = sum(len(image.label_classes) for image in matches)
    if recorded is None or label_count < _MIN_LABEL_COUNT or len(matches) < _MIN_IMAGE_COUNT:
        return
    recorded /= TASKS[checkpoint.head.task].fitness_term_count
    if (
        recorded < _MIN_RECORDED_FITNESS
        or not 1 / _MAX_SIZE_RATIO < max(size) / max(checkpoint.imgsz) < _MAX_SIZE_RATIO
    ):
        return
    measured = compute_accuracy(matches).fitness
    if measured < _MIN_RATIO * recorded:
        raise InputError(
            f"the checkpoint records a fitness of {recorded:.3f}, but reaches {measured:.3f} in PyTorch on these "
            f"{label_count:,} labels. {FORK_HINT}. If the labels are not of its task, give the images without them"
        )
