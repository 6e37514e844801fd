"""One model's pass over the images. It keeps only the matches, and a few images."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from exporter.core.boxes import Image, Ints
from exporter.core.detections import Detections
from exporter.core.nms import Thresholds, truncate_detections
from exporter.core.registry import TASKS
from exporter.data.dataset import Dataset
from exporter.data.labels import Sample
from exporter.errors import InputError
from exporter.evaluation.loop import Batch
from exporter.evaluation.metrics import ANY_AREA, AREA_RANGES, Matches, match_in_area_ranges
from exporter.reports.provenance import format_thresholds
from exporter.runtime.detector import Detector
from exporter.runtime.triton.address import is_url
from exporter.validation.coco_results import CocoEncoder
from exporter.validation.dataset import UNKNOWN_CLASS, map_classes
from exporter.validation.metrics import Metric, match_top_classes
from exporter.validation.operating_points import count_confusions, count_errors

_WORST_IMAGE_COUNT = 6


@dataclass(frozen=True, eq=False)
class ImageEvaluation:
    sample: Sample
    image: Image
    detections: Detections
    """Those that count as errors if they are wrong, without masks."""
    matches: Matches
    """By boxes, or a classifier's."""
    task_matches: Matches | None
    size_matches: list[Matches]
    confusions: Counter[tuple[int, int]]
    error_counts: tuple[int, int]
    """Missed labels and false detections."""
    coco_entries: bytes


class ModelRun:
    def __init__(
        self,
        detector: Detector,
        dataset: Dataset,
        metric: Metric,
        thresholds: Thresholds,
        *,
        merges_classes: bool,
        encodes_coco: bool,
    ) -> None:
        self.detector, self.name = detector, str(detector.model)
        self._task, self._metric = TASKS[detector.task], metric
        self._coco_encoder = CocoEncoder(dataset, self._task) if encodes_coco else None
        self._class_ids: Ints | None = None
        self.notes: list[str] = []
        if not merges_classes:
            self._class_ids, self.notes = map_classes(self.name, detector.names, dataset.names)
        self._validator = self._apply_thresholds(thresholds) if detector.output_spec.has_boxes else detector
        self.matches: list[Matches] = []
        self.task_matches: list[Matches] = []
        """For the images that have the labels which the task's own similarity needs."""
        self.size_matches: list[list[Matches]] = []
        self.confusions: Counter[tuple[int, int]] = Counter()
        self.coco_entries: list[bytes] = []
        self.worst: list[ImageEvaluation] = []

    def evaluate_batch(self, batch: Batch) -> list[ImageEvaluation]:
        """Thread-safe."""
        detections = self._validator.detect_batch(batch.images, concurrent=True)
        return list(map(self._evaluate_image, batch.samples, batch.images, map(self._convert_classes, detections)))

    def add_evaluation(self, evaluation: ImageEvaluation) -> None:
        self.matches.append(evaluation.matches)
        self.task_matches += filter(None, [evaluation.task_matches])
        self.size_matches.append(evaluation.size_matches)
        self.confusions.update(evaluation.confusions)
        self.coco_entries.append(evaluation.coco_entries)
        if any(evaluation.error_counts):
            self.worst = sorted([*self.worst, evaluation], key=lambda image: -sum(image.error_counts))[
                :_WORST_IMAGE_COUNT
            ]

    def _apply_thresholds(self, thresholds: Thresholds) -> Detector:
        detector, bias = self.detector, "so its mAP may be lower than its network's"
        try:
            validator = detector.copy_with_thresholds(thresholds)
        except InputError:
            self.notes.append(f"{self.name} has fixed thresholds ({format_thresholds(detector.thresholds)}), {bias}")
            return detector
        if is_url(detector.model):
            self.notes.append(f"{self.name} returns only the best class of each box, {bias}")
        elif detector.output_spec.suppression == "built_in":
            self.notes.append(f"{self.name} selects its detections itself, and its own limits apply")
        return validator

    def _convert_classes(self, detections: Detections) -> Detections:
        if self._class_ids is None:
            return replace(detections, class_id=np.zeros_like(detections.class_id))
        if (max_id := detections.class_id.max(initial=0)) >= len(self._class_ids):
            raise InputError(f"{self.name} has no class names and predicts class {max_id}, which the dataset lacks")
        class_ids = self._class_ids[detections.class_id]
        return replace(detections, class_id=class_ids).keep_indices(np.flatnonzero(class_ids != UNKNOWN_CLASS))

    def _evaluate_image(self, sample: Sample, image: Image, detections: Detections) -> ImageEvaluation:
        size, confidence = (image.shape[0], image.shape[1]), self._metric.error_confidence
        objects = truncate_detections(self._task.get_objects(detections), Thresholds(conf_thres=confidence))
        if self.detector.output_spec.has_boxes:
            matches, *size_matches = match_in_area_ranges(sample, size, detections, [ANY_AREA, *AREA_RANGES.values()])
            confusions = count_confusions(sample, size, objects)
        else:
            matches, size_matches = match_top_classes(sample, detections), []
            confusions = Counter([(int(matches.label_classes[0]), int(matches.class_id[0]))])
        task_matches = self._task.match_labels(sample, size, detections)
        return ImageEvaluation(
            sample,
            image,
            replace(objects, masks=()),
            matches,
            task_matches,
            size_matches,
            confusions,
            count_errors(task_matches or matches, confidence),
            self._coco_encoder.encode_image(sample.image, detections) if self._coco_encoder else b"",
        )
