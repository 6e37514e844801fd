"""Stage 2: the two outputs, row by row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from exporter.core.boxes import Floats, Ints, Size
from exporter.core.error_text import format_with_limit
from exporter.core.head import Head
from exporter.core.manifest import Drift
from exporter.core.output_spec import BOX_COLUMNS, CENTER_COLUMNS, SCORE_COLUMNS, SIZE_COLUMNS
from exporter.evaluation.drift import measure_drift, merge_drifts
from exporter.evaluation.logits import MIN_SCORE
from exporter.evaluation.tolerances import Tolerances
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.verdict import TENSORS
from exporter.reports.stages import Cell, Check, Stage, Table

HISTOGRAM_BINS = np.logspace(-7, 3, 41)
"""The bin edges of the error histograms."""
_MIN_CONFIDENCE_BOUND = 2 * MIN_SCORE
"""Unless the reference's objectness exceeds this somewhere, a model that detects nothing agrees with it."""


class TensorAccumulator:
    def __init__(self, head: Head, size: Size) -> None:
        self._strides, self._level_ends = head.strides, np.cumsum(head.count_level_rows(size))
        self._worst_drifts = [Drift(0, 0, 0, 0)] * len(head.strides)
        self._row_counts, self._center_error_sums, self._size_errors_px = np.zeros((3, len(head.strides)))
        self._center_errors_px, self._center_error_sums_px = np.zeros((2, len(head.strides)))
        self._spec, self._responsive = head.output_spec, False
        self.non_finite_count = 0
        """The number of images whose output contains NaN or infinity."""
        self.histograms = np.zeros((2, len(head.strides), len(HISTOGRAM_BINS) - 1), np.int64)
        """Per level, histograms of each row's maximum box error in pixels and of its maximum score error."""

    def add_rows(self, actual: Floats, expected: Floats, indices: Ints) -> None:
        self._responsive |= bool(self._spec.get_confidence_bound(expected).max() > _MIN_CONFIDENCE_BOUND)
        level = np.searchsorted(self._level_ends, indices, side="right")
        for index, stride in enumerate(self._strides):
            actual_rows, expected_rows = actual[level == index], expected[level == index]
            drift, error = (
                measure_drift(actual_rows, expected_rows, np.full(len(actual_rows), stride, np.float32), self._spec),
                np.abs(actual_rows - expected_rows),
            )
            self._worst_drifts[index] = merge_drifts([self._worst_drifts[index], drift])
            self._row_counts[index] += len(actual_rows)
            self._center_error_sums[index] += drift.mean_centre_cells * len(actual_rows)
            self._center_errors_px[index] = np.maximum(self._center_errors_px[index], error[:, CENTER_COLUMNS].max())
            self._center_error_sums_px[index] += error[:, CENTER_COLUMNS].mean() * len(actual_rows)
            self._size_errors_px[index] = np.maximum(self._size_errors_px[index], error[:, SIZE_COLUMNS].max())
            for kind, columns in enumerate((error[:, BOX_COLUMNS], error[:, SCORE_COLUMNS])):
                self.histograms[kind, index] += np.histogram(
                    columns.max(axis=1).clip(HISTOGRAM_BINS[0] * 1.01, HISTOGRAM_BINS[-1]), HISTOGRAM_BINS
                )[0]

    def make_checks(self, limits: Tolerances) -> list[Check]:
        drift = merge_drifts(self._worst_drifts)
        return [
            Check("images with NaN or infinity", self.non_finite_count, 0),
            Check("worst centre error in cells", drift.centre_cells, limits.centre_cells),
            Check(
                "mean centre error in cells", float(self._compute_mean_center_errors().max()), limits.mean_centre_cells
            ),
            Check("worst relative size error", drift.size_ratio, limits.size_ratio),
            Check("worst score error", drift.score, limits.score),
            Check(f"{self._spec.confidence_bound_name} logit error", drift.objectness_logit, limits.objectness_logit),
            Check("class logit error", drift.class_logit, limits.class_logit),
        ]

    def make_stage(self, limits: Tolerances) -> Stage:
        levels = zip(
            self._strides,
            self._row_counts.tolist(),
            self._worst_drifts,
            self._center_errors_px.tolist(),
            (self._center_error_sums_px / np.maximum(self._row_counts, 1)).tolist(),
            self._size_errors_px.tolist(),
            strict=True,
        )
        rows: list[tuple[Cell, ...]] = [
            (stride, int(count), center, mean, size, drift.score) for stride, count, drift, center, mean, size in levels
        ]
        columns = ("Stride", "Rows", "Worst centre, px", "Mean centre, px", "Worst size, px", "Worst score")
        worst = merge_drifts(self._worst_drifts)
        center = format_with_limit(worst.centre_cells, limits.centre_cells, " cells")
        score = format_with_limit(worst.score, limits.score)
        summary = f"Worst of {int(self._row_counts.sum()):,} rows: centre {center}, score {score}"
        findings = (
            []
            if self._responsive
            else [f"PyTorch's {self._spec.confidence_bound_name} is at most {_MIN_CONFIDENCE_BOUND:g} in every row"]
        )
        tables = [Table("Errors by level", columns, rows)]
        return Stage(TENSORS, summary, self.make_checks(limits), findings, tables, self._responsive)

    def _compute_mean_center_errors(self) -> Floats:
        return np.asarray(self._center_error_sums / np.maximum(self._row_counts, 1), np.float32)


def are_outputs_close(actual: Floats, expected: Floats, head: Head, size: Size, limits: Tolerances) -> bool:
    """Return whether two full outputs for the same images would pass this stage."""
    accumulator = TensorAccumulator(head, size)
    for actual_rows, expected_rows in zip(*map(head.output_spec.get_rows, (actual, expected)), strict=True):
        accumulator.add_rows(actual_rows, expected_rows, np.arange(len(actual_rows)))
    return all(check.passed for check in accumulator.make_checks(limits))


def cross_check_with_polygraphy(
    stage: Stage, model: ModelUnderTest, tensor: Floats, are_close: Callable[[Floats, Floats], bool]
) -> Stage:
    """Add to `stage` a check that Polygraphy's runner gives the same output for the batch `tensor`. Engines only."""
    if model.run_in_polygraphy is None:
        return stage
    is_same = are_close(model.run(tensor)[0], model.run_in_polygraphy(tensor))
    finding = f"Polygraphy's runner gives {'the same' if is_same else 'another'} output for this engine"
    check = Check("runners that disagree", int(not is_same), 0)
    return replace(stage, findings=[*stage.findings, finding], checks=[*stage.checks, check])
