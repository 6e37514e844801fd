"""The gate for a task that adds data to each box. It compares that data raw, on matched detections, and by mAP."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from exporter.core.error_text import format_with_limit
from exporter.core.output_spec import ImageOutput
from exporter.core.registry import TASKS
from exporter.evaluation.drift import measure_extra_outputs
from exporter.parity.evaluation_run import EvaluationRun
from exporter.parity.gate import Gate
from exporter.parity.stages.accuracy import check_accuracy
from exporter.parity.verdict import DETECTIONS, MAP, TENSORS
from exporter.reports.stages import Check, Stage

_MAX_REMAINING_ERROR_FRACTION = 0.25
"""A fault is the cause if it leaves at most this fraction of the error, and no more than the limit."""


class TaskGate(Gate):
    subject: ClassVar[str]
    """What the task adds, in the plural."""
    label_name: ClassVar[str]
    """What a label needs for the task's mAP."""
    tensor_check: ClassVar[str]
    agreement_check: ClassVar[str]
    agreement_summary: ClassVar[str]
    """A format string for the pooled result of `Task.measure_agreement`, and its minimum."""

    def get_agreement_limit(self) -> float:
        return self.limits.mean_iou_error

    def iterate_faults(self, actual: ImageOutput, expected: ImageOutput) -> Iterator[tuple[str, ImageOutput]]:
        """Yield each known fault, and the output that it would make of `expected`."""
        yield from ()

    def extend_stages(self, stages: dict[str, Stage], evaluation: EvaluationRun) -> dict[str, Stage]:
        return {
            TENSORS: self._extend_tensors(stages[TENSORS], evaluation),
            DETECTIONS: self._extend_detections(stages[DETECTIONS], evaluation),
            MAP: self._extend_accuracy(stages[MAP], evaluation),
        }

    def _extend_tensors(self, stage: Stage, evaluation: EvaluationRun) -> Stage:
        if evaluation.worst_extra_outputs is None:
            return stage
        (error, actual, expected), spec = evaluation.worst_extra_outputs, self.reference.checkpoint.head.output_spec
        check, findings = Check(self.tensor_check, error, self.limits.raw_ratio), list(stage.findings)
        if check.failed:
            limit = min(self.limits.raw_ratio, _MAX_REMAINING_ERROR_FRACTION * error)
            faults = self.iterate_faults(actual, expected)
            findings += [cause for cause, output in faults if measure_extra_outputs(actual, output, spec) <= limit][:1]
        summary = f"{stage.summary}, {self.subject} {format_with_limit(error, check.limit)}"
        return replace(stage, summary=summary, checks=[*stage.checks, check], findings=findings)

    def _extend_detections(self, stage: Stage, evaluation: EvaluationRun) -> Stage:
        """Rounding can make NMS keep a neighboring row with other data, so the worst of several pairs is excluded."""
        pairs = sorted(evaluation.agreements, key=lambda pair: pair[1] - pair[0])
        agreeing, total = np.sum([(0, 0), *pairs[: max(1, len(pairs) - 1)]], axis=0).tolist()
        if not total:
            return replace(stage, findings=[*stage.findings, f"There were no {self.subject} to compare"])
        check = Check(self.agreement_check, 1 - agreeing / total, self.get_agreement_limit())
        summary = f"{stage.summary}; {self.agreement_summary.format(agreeing / total, 1 - check.limit)}"
        return replace(stage, summary=summary, checks=[*stage.checks, check])

    def _extend_accuracy(self, stage: Stage, evaluation: EvaluationRun) -> Stage:
        if not stage.checks:
            return stage
        map_name = TASKS[self.reference.checkpoint.head.task].map_name
        if missing_count := len(evaluation.cases) - len(evaluation.task_matches[0]):
            finding = f"{map_name} mAP was not measured: {missing_count} images have labels with no {self.label_name}"
            return replace(stage, findings=[*stage.findings, finding])
        task_stage = check_accuracy(*evaluation.task_matches, self.reference.checkpoint.names, self.limits)
        return replace(
            stage,
            findings=[*stage.findings, f"{map_name} {task_stage.summary}"],
            checks=[
                *stage.checks,
                *(replace(check, name=f"{check.name} of {self.subject}") for check in task_stage.checks),
            ],
            tables=[
                *stage.tables,
                *(replace(table, title=f"{table.title}, {self.subject}") for table in task_stage.tables),
            ],
        )
