"""Learning rate, momentum and gradient accumulation over a run."""

import math
from dataclasses import dataclass

from exporter.training.settings import Settings

NOMINAL_BATCH_SIZE = 64
"""Gradients are accumulated over about this many images."""
_MIN_WARMUP_STEPS = 100


@dataclass(frozen=True)
class ScheduleState:
    lr: float
    bias_lr: float
    momentum: float
    accumulation_steps: int
    run_fraction: float
    """0 in the first epoch and 1 in the last."""


def get_schedule_state(step: int, steps_per_epoch: int, settings: Settings) -> ScheduleState:
    hyp = settings.hyp
    progress = step // steps_per_epoch / settings.epochs
    decay_fraction = (1 - math.cos(math.pi * progress)) / 2 if settings.cos_lr else progress
    lr = hyp.lr0 * (1 - decay_fraction * (1 - hyp.lrf))
    warmup_fraction = min(1, step / max(round(hyp.warmup_epochs * steps_per_epoch), _MIN_WARMUP_STEPS))

    def interpolate_warmup(start: float, end: float) -> float:
        return start + warmup_fraction * (end - start)

    accumulation_steps = max(1, round(interpolate_warmup(1, NOMINAL_BATCH_SIZE / settings.batch_size)))
    return ScheduleState(
        interpolate_warmup(0, lr),
        interpolate_warmup(hyp.warmup_bias_lr, lr),
        interpolate_warmup(hyp.warmup_momentum, hyp.momentum),
        accumulation_steps,
        step // steps_per_epoch / max(1, settings.epochs - 1),
    )
