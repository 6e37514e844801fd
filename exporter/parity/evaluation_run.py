"""Runs the model and the reference on all images, keeping only statistics and a few kilobytes per image."""

from dataclasses import dataclass

import numpy as np

from exporter.core.boxes import Floats, Image
from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.nms import Thresholds, truncate_detections
from exporter.core.output_spec import ImageOutput
from exporter.core.progress import Progress
from exporter.core.registry import TASKS
from exporter.data.labels import Sample
from exporter.evaluation.drift import measure_extra_outputs
from exporter.evaluation.loop import Batch
from exporter.evaluation.matching import pair_detections
from exporter.evaluation.metrics import Matches
from exporter.parity.case import Case, OutputLoss
from exporter.parity.image_result import ImageResult, make_image_result
from exporter.parity.images import FULL_COMPARISON_IMAGE_COUNT, ImageSet
from exporter.parity.model_under_test import ModelUnderTest
from exporter.parity.reference import ReferenceModel, ReferenceResult
from exporter.parity.stages.detections import DetectionAccumulator
from exporter.parity.stages.tensors import TensorAccumulator


@dataclass(frozen=True, eq=False)
class ImageComparison:
    case: Case
    actual: ImageResult
    expected: ReferenceResult
    is_finite: bool
    full_outputs: tuple[ImageOutput, ImageOutput] | None


class EvaluationRun:
    def __init__(
        self, model: ModelUnderTest, reference: ReferenceModel, images: ImageSet, thresholds: Thresholds
    ) -> None:
        self._model, self._reference, self._images, self._thresholds = model, reference, images, thresholds
        self.tensors = TensorAccumulator(reference.checkpoint.head, model.size)
        self.detections = DetectionAccumulator(reference.checkpoint.names, thresholds)
        self.cases: list[Case] = []
        self.losses: tuple[list[OutputLoss], list[OutputLoss]] = [], []
        """The model's values, then the reference's. `matches` has the same order."""
        self.matches: tuple[list[Matches], list[Matches]] = [], []
        self.task_matches: tuple[list[Matches], list[Matches]] = [], []
        """By the task's own similarity, for the images that have the labels."""
        self.agreements: list[list[float]] = []
        """The result of `Task.measure_agreement` for each pair of matched detections."""
        self.worst_extra_outputs: tuple[float, ImageOutput, ImageOutput] | None = None
        """The largest result of `measure_extra_outputs`, with the model's and the reference's outputs."""
        self.failures: list[str] = []
        self.cache_hit_count = 0
        self._worst: tuple[float, list[Sample], int] = (-1, [], 0)

    def evaluate_images(self, progress: Progress) -> None:
        self.failures = self._images.evaluate_batches(
            self._model.batch, self._compare_batch, self._accumulate_batch, progress
        )

    def get_worst_batch(self) -> tuple[Floats, int]:
        """Return the input batch with the largest output error, and the index of that image in the batch."""
        _, samples, slot = self._worst
        tensor = to_tensor([self._images.read(sample) for sample in samples], self._model.size)
        return tensor[np.arange(self._model.batch) % len(tensor)], slot

    def _compare_batch(self, batch: Batch) -> list[ImageComparison]:
        model, checkpoint, comparisons = self._model, self._reference.checkpoint, []
        cases = [self._make_case(sample, image) for sample, image in zip(batch.samples, batch.images, strict=True)]
        tensor = to_tensor(batch.images, model.size)
        for slot, (case, image, *arrays) in enumerate(zip(cases, tensor, *model.compute_outputs(tensor), strict=True)):
            expected = self._reference.get_result(image, case)
            is_finite = all(np.isfinite(array).all() for array in arrays)
            arrays = arrays if is_finite else [np.nan_to_num(array, nan=0, posinf=0, neginf=0) for array in arrays]
            output = checkpoint.head.output_spec.read_image_output(arrays, model.size)
            indices = expected.result.indices
            actual = make_image_result(output, indices, case, checkpoint.head, checkpoint.loss, self._thresholds)
            full_outputs = (
                (output, self._reference.compute_image_output(image))
                if batch.indices[0] + slot < FULL_COMPARISON_IMAGE_COUNT
                else None
            )
            comparisons.append(ImageComparison(case, actual, expected, is_finite, full_outputs))
        return comparisons

    def _make_case(self, sample: Sample, image: Image) -> Case:
        letterbox = Letterbox.from_sizes((image.shape[0], image.shape[1]), self._model.size)
        return Case(sample, letterbox, self._images.labeled)

    def _accumulate_batch(self, comparisons: list[ImageComparison]) -> None:
        samples = [comparison.case.sample for comparison in comparisons]
        for slot, comparison in enumerate(comparisons):
            self._accumulate_image(comparison, samples, slot)

    def _accumulate_image(self, comparison: ImageComparison, batch: list[Sample], slot: int) -> None:
        actual, expected = comparison.actual, comparison.expected.result
        actual_rows, expected_rows = (output.rows for output in comparison.full_outputs or (actual, expected))
        self.tensors.add_rows(
            actual_rows, expected_rows, np.arange(len(actual_rows)) if comparison.full_outputs else expected.indices
        )
        self.tensors.non_finite_count += not comparison.is_finite
        self.detections.add_image(comparison.case, actual, expected, comparison.expected.reasons)
        self.cases.append(comparison.case)
        self.cache_hit_count += comparison.expected.cached
        self._accumulate_results(actual, expected)
        self._accumulate_agreement(actual.relaxed_detections, expected.relaxed_detections)
        spec = self._reference.checkpoint.head.output_spec
        if comparison.full_outputs and not spec.has_only_boxes:
            extra_error = measure_extra_outputs(*comparison.full_outputs, spec)
            if self.worst_extra_outputs is None or extra_error > self.worst_extra_outputs[0]:
                self.worst_extra_outputs = extra_error, *comparison.full_outputs
        error = (
            float((np.abs(actual_rows - expected_rows) / np.maximum(np.abs(expected_rows), 1)).max())
            if comparison.is_finite
            else np.inf
        )
        if error > self._worst[0]:
            self._worst = error, batch, slot

    def _accumulate_results(self, actual: ImageResult, expected: ImageResult) -> None:
        for side, result in enumerate((actual, expected)):
            if result.loss is not None:
                self.losses[side].append(result.loss)
            if result.matches:
                self.matches[side].append(result.matches)
            if result.task_matches:
                self.task_matches[side].append(result.task_matches)

    def _accumulate_agreement(self, actual: Detections, expected: Detections) -> None:
        """Both are at the relaxed thresholds."""
        head = self._reference.checkpoint.head
        if not head.output_spec.has_only_boxes:
            pairs = pair_detections(*(truncate_detections(side, self._thresholds) for side in (expected, actual)))
            self.agreements += TASKS[head.task].measure_agreement(*pairs).tolist()
