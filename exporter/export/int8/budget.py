"""The accuracy budget: agreement with the float model on held-out images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exporter.core.boxes import Floats, Size
from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox
from exporter.core.manifest import Agreement
from exporter.core.nms import Thresholds
from exporter.core.progress import Progress
from exporter.core.registry import TASKS
from exporter.data.images import read_image
from exporter.data.labels import Sample
from exporter.errors import InputError
from exporter.evaluation.loop import Batch, evaluate_samples, postprocess_for_map
from exporter.evaluation.matching import MATCH_IOU, pair_detections
from exporter.evaluation.metrics import Matches, bootstrap_map_difference, compute_accuracy, match_detections
from exporter.evaluation.sampling_error import estimate_required_images, estimate_required_images_for_map
from exporter.export.fitness_check import check_recorded_fitness
from exporter.export.int8.options import Int8
from exporter.model.checkpoint import Checkpoint

_DEFAULT_MAX_LOST_FRACTION, _DEFAULT_MAX_MAP_DROP = 0.07, 0.5
_ONE_SIDED_95_Z_SCORE = 1.645

PredictFunction = Callable[[Floats], list[Floats]]


@dataclass(frozen=True)
class _Predictions:
    detections: list[Detections]
    matches: list[Matches]
    """By the task's own similarity, unless some image lacks the labels for it."""
    box_matches: list[Matches]


class AccuracyBudget:
    """It is met only if the measured loss is within it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        size: Size,
        samples: Sequence[Sample],
        options: Int8,
        thresholds: Thresholds,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._size, self._samples = checkpoint, size, samples
        self._thresholds, self._progress = thresholds, progress
        self.required_images: int | None = None
        """The image count that would decide, if every excess that `evaluate_model` found could be sampling error."""
        self._has_labels = checkpoint.head.output_spec.has_boxes and any(len(sample.labels) for sample in samples)
        if options.max_map_drop is not None and not self._has_labels:
            raise InputError(f"--max-map-drop needs boxes, and the images held out of {options.data} have none")
        self._max_map_drop = _DEFAULT_MAX_MAP_DROP if options.max_map_drop is None else options.max_map_drop
        self._reference = self._collect_predictions(checkpoint.compute_outputs, "FP32")
        check_recorded_fitness(checkpoint, self._reference.box_matches, size)
        self._reference_map = compute_accuracy(self._reference.matches).map50_95 if self._has_labels else 0
        # A mAP below the allowed drop cannot fall by that much, so it limits nothing.
        is_limited_by_map = options.max_map_drop is not None or 100 * self._reference_map > _DEFAULT_MAX_MAP_DROP
        self._max_lost_fraction = (
            options.max_lost if options.max_lost is not None else 1 if is_limited_by_map else _DEFAULT_MAX_LOST_FRACTION
        )
        if not any(map(len, self._reference.detections)) and options.max_lost != 1:
            raise InputError(
                f"the model finds nothing above {thresholds.conf_thres} in {len(samples)} held-out images, so INT8 "
                "cannot be judged. Calibrate on images with its objects in them"
            )

    def evaluate_model(self, predict: PredictFunction) -> tuple[Agreement, str | None]:
        """Return the agreement of `predict` with FP32, and a description of any budget that it exceeds."""
        reference, quantized = self._reference, self._collect_predictions(predict, "INT8")
        expected_count, actual_count = (sum(map(len, side.detections)) for side in (reference, quantized))
        task = TASKS[self._checkpoint.head.task]
        agreeing, total = np.vstack(
            [
                task.measure_agreement(*pair_detections(*pair))
                for pair in zip(reference.detections, quantized.detections, strict=True)
            ]
        ).T
        matched = int((agreeing >= MATCH_IOU * total).sum())
        agreement, problems = (
            Agreement(len(self._samples), expected_count, expected_count - matched, actual_count - matched),
            [],
        )
        image_count, required_images, lost_limit = len(self._samples), [], self._max_lost_fraction * expected_count
        if self._max_lost_fraction < 1:
            agreement = replace(agreement, max_lost=int(lost_limit))
        if agreement.lost > lost_limit:
            lower_bound = agreement.lost - _ONE_SIDED_95_Z_SCORE * math.sqrt(lost_limit * (1 - self._max_lost_fraction))
            required_images.append(estimate_required_images(agreement.lost, lower_bound, lost_limit, image_count))
            problems.append(
                f"{agreement.lost} of {expected_count} detections are lost, where {self._max_lost_fraction:.1%} may be"
            )
        if self._has_labels:
            reference_map, quantized_map = self._reference_map, compute_accuracy(quantized.matches).map50_95
            agreement = replace(agreement, map_fp32=reference_map, map_int8=quantized_map)
            if math.isfinite(limit := self._max_map_drop / 100):
                agreement = replace(agreement, max_map_drop=limit)
            if (drop := reference_map - quantized_map) > limit:
                interval = bootstrap_map_difference(reference.matches, quantized.matches)
                required_images.append(estimate_required_images_for_map(drop, interval, limit, image_count))
                problems.append(f"mAP50-95 falls by {100 * drop:.2f}, where it may by {self._max_map_drop:g}")
        self.required_images = None if None in required_images else max(filter(None, required_images), default=None)
        return agreement, " and ".join(problems) or None

    def _collect_predictions(self, predict: PredictFunction, precision: str) -> _Predictions:
        head, samples = self._checkpoint.head, self._samples
        task = TASKS[head.task]

        def evaluate_image(batch: Batch) -> tuple[Detections, Matches | None, Matches | None]:
            (sample,), (image,) = batch.samples, batch.images
            outputs = predict(self._checkpoint.preprocessing.make_tensor([image], self._size))
            (output,) = head.output_spec.read_batch_outputs(outputs, self._size)
            letterbox = Letterbox.from_sizes((image.shape[0], image.shape[1]), self._size)
            objects = task.get_objects(task.postprocess_output(output, head.output_spec, letterbox, self._thresholds))
            if not self._has_labels:
                return objects, None, None
            arguments = sample, letterbox.source, postprocess_for_map(output, head, letterbox)
            return objects, match_detections(*arguments), task.match_labels(*arguments)

        description = f"Held-out images in {precision}"
        results = list(
            evaluate_samples(
                samples, lambda index: read_image(samples[index].image), evaluate_image, self._progress, description
            )
        )
        detections, box_matches, task_matches = zip(*results, strict=True)
        matches = task_matches if all(task_matches) else box_matches
        return _Predictions(list(detections), list(filter(None, matches)), list(filter(None, box_matches)))
