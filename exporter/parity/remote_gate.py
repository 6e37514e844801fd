"""The gate for a deployment: its contract, then its detections and mAP from whole images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from exporter.core.boxes import Ints
from exporter.core.built_in_nms import check_built_in_thresholds
from exporter.core.detections import Detections
from exporter.core.letterbox import to_tensor
from exporter.core.nms import VALIDATION, Thresholds
from exporter.core.progress import Progress
from exporter.core.registry import TASKS
from exporter.core.task import Task
from exporter.errors import InputError
from exporter.evaluation.loop import Batch
from exporter.evaluation.metrics import Matches, match_detections
from exporter.evaluation.tolerances import Tolerances
from exporter.export.batch_norm_check import check_batch_norm_statistics
from exporter.export.fitness_check import check_recorded_fitness
from exporter.parity.case import Case
from exporter.parity.evaluation_run import EvaluationRun
from exporter.parity.gate import Gate, GateResult
from exporter.parity.image_result import THRESHOLD_MARGIN, ImageResult, filter_candidates, relax_thresholds
from exporter.parity.images import ImageSet
from exporter.parity.missed_labels import classify_misses
from exporter.parity.reference import ReferenceModel
from exporter.parity.remote import NO_ROWS_MESSAGE, Deployment
from exporter.parity.stages.accuracy import check_accuracy
from exporter.parity.stages.contract import check_contract, get_expected_shape, get_expected_shapes
from exporter.parity.stages.detections import DetectionAccumulator
from exporter.parity.verdict import CONTRACT, DETECTIONS, MAP, NO_LABELS_MESSAGE, SHAPE_MISMATCH_MESSAGE, STAGES
from exporter.reports.stages import Stage, Table

_DEEPSTREAM_DIFFERENCE_TITLE = "DeepStream's cost, against PyTorch run as yolo-run does"


@dataclass(frozen=True, eq=False)
class _DeploymentComparison:
    case: Case
    actual: ImageResult
    expected: ImageResult
    """PyTorch with the host's preprocessing and NMS, at the recommended settings."""
    baseline: ImageResult
    """PyTorch with yolo-run's letterbox and NMS."""
    reasons: Ints
    source_detections: tuple[Detections, Detections]
    """The deployment's and the baseline's, in source pixels."""


class DeploymentEvaluationRun(EvaluationRun):
    """Measures mAP with only the best class of each box, on all sides, because a deployment returns no other."""

    def __init__(
        self,
        model: Deployment,
        reference: ReferenceModel,
        images: ImageSet,
        thresholds: Thresholds,
        limits: Tolerances,
    ) -> None:
        super().__init__(model, reference, images, thresholds)
        self._deployment = model
        self.baseline_detections = DetectionAccumulator(reference.checkpoint.names, thresholds)
        self.baseline_matches: list[Matches] = []
        relaxed = available = relax_thresholds(thresholds)
        validation = VALIDATION
        if nms := model.built_in_nms:
            available = replace(
                relaxed, conf_thres=max(relaxed.conf_thres, nms.conf_thres), max_det=min(relaxed.max_det, nms.max_det)
            )
            validation = Thresholds.from_defaults(nms)
            self.detections.hidden_flip_limit = nms.conf_thres + min(limits.mean_score_error, THRESHOLD_MARGIN)
        map_thresholds = [validation] if images.labeled else []
        self._reference_thresholds = [relaxed, *map_thresholds]
        self._deployment_thresholds = [available, *map_thresholds]

    def evaluate_images(self, progress: Progress) -> None:
        self.failures = self._images.evaluate_batches(1, self._compare_image, self._add_comparison, progress)

    def _compare_image(self, batch: Batch) -> _DeploymentComparison | InputError:
        model, reference, checkpoint = self._deployment, self._reference, self._reference.checkpoint
        (sample,), (image,) = batch.samples, batch.images
        try:
            actual_detections = model.detect(sample.image, image, self._deployment_thresholds)
        except InputError as error:
            return error
        case, task, spec = self._make_case(sample, image), TASKS[checkpoint.head.task], checkpoint.head.output_spec
        output = reference.compute_image_output(to_tensor([image], model.size)[0])
        rows, detection_sets = (
            output.rows,
            [
                task.restore_detections(
                    task.postprocess_output(output, spec, case.letterbox, thresholds), case.letterbox
                )
                for thresholds in self._reference_thresholds
            ],
        )
        expected = baseline = _make_image_result(case, detection_sets, task)
        if model.simulate_recommended_host:
            expected = _make_image_result(
                case, model.simulate_recommended_host(reference.compute_rows, image, self._reference_thresholds), task
            )
        expected = replace(expected, candidates=filter_candidates(rows, spec, self._thresholds))
        reasons = classify_misses(rows, baseline, case, checkpoint, self._thresholds)
        actual, source_detections = (
            _make_image_result(case, actual_detections, task),
            (actual_detections[0], detection_sets[0]),
        )
        return _DeploymentComparison(case, actual, expected, baseline, reasons, source_detections)

    def _add_comparison(self, comparison: _DeploymentComparison) -> None:
        self.cases.append(comparison.case)
        self.detections.add_image(comparison.case, comparison.actual, comparison.expected, comparison.reasons)
        self.baseline_detections.add_image(comparison.case, comparison.actual, comparison.baseline, comparison.reasons)
        self._accumulate_results(comparison.actual, comparison.expected)
        self._accumulate_agreement(*comparison.source_detections)
        if comparison.baseline.matches:
            self.baseline_matches.append(comparison.baseline.matches)


class DeploymentGate(Gate):
    def run_stages(self, progress: Progress) -> GateResult:
        model, checkpoint, limits = self.model, self.reference.checkpoint, self.limits
        assert isinstance(model, Deployment)
        if not checkpoint.head.output_spec.has_boxes:
            raise InputError("a served classifier returns only five classes for each image. Gate its ONNX file instead")
        stages = {name: Stage(name, NO_ROWS_MESSAGE) for name in STAGES} | {CONTRACT: self._check_contract(model)}
        if get_expected_shape(model, model.manifest.head) != get_expected_shape(model, checkpoint.head):
            return GateResult([stages[CONTRACT], *(Stage(name, SHAPE_MISMATCH_MESSAGE) for name in STAGES[1:])])

        if model.built_in_nms:
            check_built_in_thresholds(model.built_in_nms, self.thresholds, "the engine")
        check_batch_norm_statistics(checkpoint, [sample.image for sample in self.images.samples])
        evaluation = DeploymentEvaluationRun(model, self.reference, self.images, self.thresholds, limits)
        evaluation.evaluate_images(progress)
        check_recorded_fitness(checkpoint, evaluation.baseline_matches, model.size)
        progress("Summing up", 0, None)
        stages |= {DETECTIONS: evaluation.detections.make_stage(limits), MAP: Stage(MAP, NO_LABELS_MESSAGE)}
        if stages[DETECTIONS].status == "not run":  # with no rows to compare either, any model would pass
            raise InputError(f"{stages[DETECTIONS].summary}, so nothing was compared. Give images that contain objects")
        differences = [evaluation.baseline_detections.make_stage(limits)]
        if any(len(case.sample.labels) for case in evaluation.cases):
            stages[MAP] = check_accuracy(*evaluation.matches, checkpoint.names, limits)
            if nms := model.built_in_nms:
                finding = f"Both sides use the engine's built-in NMS settings, with confidence above {nms.conf_thres}"
                stages[MAP] = replace(stages[MAP], findings=[finding])
            if model.simulate_recommended_host:
                differences.append(
                    check_accuracy(evaluation.matches[0], evaluation.baseline_matches, checkpoint.names, limits)
                )
        if model.simulate_recommended_host:
            stages |= {
                difference.name: _add_deepstream_difference(stages[difference.name], difference)
                for difference in differences
            }
        stages |= TASKS[checkpoint.head.task].get_gate_type()(**vars(self)).extend_stages(stages, evaluation)
        return GateResult.from_evaluation(list(stages.values()), evaluation)

    def _check_contract(self, model: Deployment) -> Stage:
        """Check the contract from the manifest, since a deployment exposes no graph."""
        stage = check_contract(
            model, self.reference.checkpoint, *get_expected_shapes(model, model.manifest.head) or [()]
        )
        return replace(stage, findings=stage.findings[: int(sum(check.value for check in stage.checks))])


def _make_image_result(case: Case, detection_sets: Sequence[Detections], task: Task) -> ImageResult:
    """Build a result from detections in source pixels: at the relaxed thresholds and, with labels, those for mAP."""
    relaxed_detections = replace(detection_sets[0], xyxy=case.letterbox.to_canvas(detection_sets[0].xyxy))
    result = ImageResult(np.zeros(0, np.int64), np.zeros((0, 0), np.float32), relaxed_detections)
    if not case.labeled:
        return result
    arguments = case.sample, case.letterbox.source, detection_sets[1]
    return replace(result, matches=match_detections(*arguments), task_matches=task.match_labels(*arguments))


def _add_deepstream_difference(stage: Stage, difference: Stage) -> Stage:
    """Add `difference` to `stage` as a finding and a table. It has no limit, since no setting removes it."""
    table = Table(
        _DEEPSTREAM_DIFFERENCE_TITLE, ("Measure", "Value"), [(check.name, check.value) for check in difference.checks]
    )
    return replace(
        stage,
        findings=[f"{_DEEPSTREAM_DIFFERENCE_TITLE}: {difference.summary}", *stage.findings],
        tables=[table, *stage.tables],
    )
