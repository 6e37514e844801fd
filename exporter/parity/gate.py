"""The gate for detectors: runs the six stages in order."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from exporter.core.nms import Thresholds
from exporter.core.progress import Progress
from exporter.evaluation.tolerances import Tolerances
from exporter.export.batch_norm_check import check_batch_norm_statistics
from exporter.export.fitness_check import check_recorded_fitness
from exporter.parity.case import GateTargets
from exporter.parity.diagnostics import diagnose_mismatch
from exporter.parity.evaluation_run import EvaluationRun
from exporter.parity.images import ImageSet
from exporter.parity.layers import find_first_divergence
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.reference import ReferenceModel
from exporter.parity.stages.accuracy import check_accuracy
from exporter.parity.stages.contract import probe_contract
from exporter.parity.stages.loss import check_loss
from exporter.parity.stages.tensors import are_outputs_close, cross_check_with_polygraphy
from exporter.parity.verdict import (
    CONTRACT,
    DETECTIONS,
    LOSS,
    MAP,
    NO_LABELS_MESSAGE,
    ROUND_TRIP,
    SHAPE_MISMATCH_MESSAGE,
    STAGES,
    TENSORS,
)
from exporter.reports.stages import Stage

_NO_TARGET_LOGIC_MESSAGE = "The model family has no target logic"


@dataclass(frozen=True)
class GateResult:
    stages: list[Stage]
    image_count: int = 0
    failures: list[str] = field(default_factory=list)
    """The errors of images that were skipped."""
    evaluation: EvaluationRun | None = None
    """None if no boxes were compared."""

    @classmethod
    def from_evaluation(cls, stages: list[Stage], evaluation: EvaluationRun) -> "GateResult":
        return cls(stages, len(evaluation.cases), evaluation.failures, evaluation)


@dataclass(frozen=True)
class Gate:
    """Compares boxes. A task overrides `extend_stages` to compare further outputs."""

    model: ModelUnderTest
    reference: ReferenceModel
    weights: Path
    images: ImageSet
    thresholds: Thresholds
    limits: Tolerances

    def run_stages(self, progress: Progress) -> GateResult:
        model, checkpoint, limits = self.model, self.reference.checkpoint, self.limits
        contract, is_comparable = probe_contract(model, checkpoint)
        if not is_comparable:
            return GateResult([contract, *(Stage(name, SHAPE_MISMATCH_MESSAGE) for name in STAGES[1:])])

        check_batch_norm_statistics(checkpoint, [sample.image for sample in self.images.samples])
        evaluation, family = EvaluationRun(model, self.reference, self.images, self.thresholds), checkpoint.head.family
        evaluation.evaluate_images(progress)
        check_recorded_fitness(checkpoint, evaluation.matches[1], model.size)
        progress("Summing up", 0, None)
        has_labels = any(len(case.sample.labels) for case in evaluation.cases)
        targets = GateTargets(evaluation.cases if self.images.labeled else [], *evaluation.losses)
        with ThreadPoolExecutor(1) as pool:  # overlaps the two slowest stages
            accuracy_future = (
                pool.submit(check_accuracy, *evaluation.matches, checkpoint.names, limits) if has_labels else None
            )
            round_trip = family.check_round_trip(model, checkpoint, targets, limits)
        if evaluation.losses[0] and has_labels:
            loss = check_loss(*evaluation.losses, family.get_loss_terms(checkpoint.head), limits)
        else:
            loss = Stage(LOSS, _NO_TARGET_LOGIC_MESSAGE if has_labels else NO_LABELS_MESSAGE)
        stages = {
            CONTRACT: contract,
            TENSORS: evaluation.tensors.make_stage(limits),
            ROUND_TRIP: round_trip or Stage(ROUND_TRIP, _NO_TARGET_LOGIC_MESSAGE),
            LOSS: loss,
            DETECTIONS: evaluation.detections.make_stage(limits),
            MAP: accuracy_future.result() if accuracy_future else Stage(MAP, NO_LABELS_MESSAGE),
        }
        stages |= self.extend_stages(stages, evaluation)
        stages[TENSORS] = self._check_tensors(stages[TENSORS], evaluation)
        return GateResult.from_evaluation(list(stages.values()), evaluation)

    def extend_stages(self, stages: dict[str, Stage], evaluation: EvaluationRun) -> dict[str, Stage]:
        """Return the stages that the task changes, by name."""
        return {}

    def _check_tensors(self, stage: Stage, evaluation: EvaluationRun) -> Stage:
        model, checkpoint = self.model, self.reference.checkpoint
        tensor, slot = evaluation.get_worst_batch()
        findings = list(stage.findings)
        if stage.status == "failed":
            if cause := diagnose_mismatch(model, checkpoint, self.weights, tensor, self.limits):
                findings.append(cause)
            if model.graph and len(checkpoint.network.model):  # a fork's layers are in another process
                findings.append(find_first_divergence(model.graph, checkpoint.network, tensor, slot))
        return cross_check_with_polygraphy(
            replace(stage, findings=findings),
            model,
            tensor,
            lambda actual, expected: are_outputs_close(actual, expected, checkpoint.head, model.size, self.limits),
        )
