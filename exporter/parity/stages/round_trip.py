"""Stage 3: the errors of training targets that a graph has decoded. Each family encodes its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from exporter.core.boxes import Floats
from exporter.core.error_text import format_with_limit
from exporter.core.output_spec import BOX_COLUMNS, CENTER_COLUMNS, SCORE_COLUMNS, SIZE_COLUMNS
from exporter.evaluation.round_trip import SCORE_TOLERANCE
from exporter.evaluation.tolerances import Tolerances
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.verdict import ROUND_TRIP
from exporter.reports.stages import Cell, Check, Stage, Table


@dataclass
class LevelErrors:
    slot_count: int = 0
    max_errors: Floats = field(default_factory=lambda: np.zeros(3, np.float32))
    """The maximum center and size errors in pixels, and the maximum score error."""
    faults: list[str] = field(default_factory=list)
    """As diagnosed from the first batch that has any. Each completes the sentence "the decode ..."."""

    def add_batch(
        self, actual: Floats, expected: Floats, pixel_limit: float, diagnose_faults: Callable[[], list[str]]
    ) -> None:
        error = np.abs(actual - expected)
        errors = [error[:, columns].max(initial=0) for columns in (CENTER_COLUMNS, SIZE_COLUMNS, SCORE_COLUMNS)]
        self.slot_count += len(actual)
        self.max_errors = np.maximum(self.max_errors, errors)
        has_box_errors = not error[:, BOX_COLUMNS].max(initial=0) <= pixel_limit
        if self.faults or (not has_box_errors and errors[2] <= SCORE_TOLERANCE):
            return
        if has_box_errors and np.array_equal(actual, actual.astype(np.float16)):
            self.faults = ["works in FP16, which is too coarse for pixel coordinates"]
        else:
            self.faults = diagnose_faults()


def make_round_trip_stage(
    model: ModelUnderTest,
    strides: Sequence[int],
    levels: Sequence[LevelErrors] | None,
    limits: Tolerances,
    findings: list[str],
    tables: list[Table],
) -> Stage:
    """Return the stage, with the family's own `findings` and `tables`. `levels` is None if the decode cannot be run."""
    if levels is None:
        reason = (
            "The decode cannot be run apart from the network"
            if model.file
            else "The engine's own ONNX file is not beside it"
        )
        return Stage(ROUND_TRIP, reason, [], findings, tables)
    max_errors = np.max([level.max_errors for level in levels], axis=0)
    max_box_error = float(max_errors[:2].max())
    checks = [
        Check("worst box error in pixels", max_box_error, limits.round_trip_px),
        Check("worst score error", float(max_errors[2]), SCORE_TOLERANCE),
    ]
    rows: list[tuple[Cell, ...]] = []
    faults: dict[str, list[str]] = {}
    for stride, level in zip(strides, levels, strict=True):
        rows.append((stride, level.slot_count, *level.max_errors.tolist()))
        for fault in level.faults:
            faults.setdefault(fault, []).append(str(stride))
    findings = [f"At stride {', '.join(names)} the decode {fault}" for fault, names in faults.items()] + findings
    table = Table("Errors by level", ("Stride", "Slots", "Worst centre, px", "Worst size, px", "Worst score"), rows)
    error_text = format_with_limit(max_box_error, limits.round_trip_px, " px")
    summary = f"{sum(level.slot_count for level in levels):,} slots came back within {error_text}"
    return Stage(ROUND_TRIP, summary, checks, findings, [table, *tables])
