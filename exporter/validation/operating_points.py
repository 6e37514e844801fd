"""Precision, recall and errors at a confidence threshold, by the matches at IoU 0.5."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from exporter.core.boxes import Size, compute_iou
from exporter.core.detections import Detections
from exporter.data.labels import Sample, to_pixels
from exporter.evaluation.matching import MATCH_IOU, match_greedily
from exporter.evaluation.metrics import HIT, MISS, Matches, Reals

CONFIDENCES = np.linspace(0, 1, 201).round(3)
BACKGROUND = -1


@dataclass(frozen=True, eq=False)
class ThresholdCurves:
    """Each is [classes that have labels, `CONFIDENCES`]. Where a class has no detection, its precision is 0."""

    precision: Reals
    recall: Reals
    f1: Reals

    @classmethod
    def from_matches(cls, images: Sequence[Matches]) -> "ThresholdCurves":
        class_ids, label_counts = np.unique(
            np.concatenate([image.label_classes for image in images]), return_counts=True
        )
        counts = np.zeros((2, len(class_ids), len(CONFIDENCES)))
        for image in images:
            rows = np.searchsorted(class_ids, image.class_id).clip(max=len(class_ids) - 1)
            columns = (np.searchsorted(CONFIDENCES, image.confidence) - 1).clip(min=0)
            for outcome_counts, outcome in zip(counts, (HIT, MISS), strict=True):
                is_counted = (image.outcome[:, 0] == outcome) & (class_ids[rows] == image.class_id)
                np.add.at(outcome_counts, (rows[is_counted], columns[is_counted]), 1)
        hits, misses = counts[..., ::-1].cumsum(axis=2)[..., ::-1]
        labels = label_counts[:, None]
        return cls(hits / np.maximum(hits + misses, 1), hits / labels, 2 * hits / (hits + misses + labels))


def count_errors(matches: Matches, confidence: float, class_ids: Collection[int] = ()) -> tuple[int, int]:
    """Return an image's missed labels and its false detections above `confidence`: in `class_ids`, or else in all."""
    outcome, label_count = matches.outcome[matches.confidence > confidence, 0], len(matches.label_classes)
    if class_ids:
        outcome = outcome[np.isin(matches.class_id[matches.confidence > confidence], list(class_ids))]
        label_count = int(np.isin(matches.label_classes, list(class_ids)).sum())
    return label_count - int((outcome == HIT).sum()), int((outcome == MISS).sum())


def count_confusions(sample: Sample, size: Size, detections: Detections) -> Counter[tuple[int, int]]:
    """Count pairs of labeled and predicted class. Boxes are paired by overlap, those of the same class first."""
    label_classes = sample.labels[:, 0].astype(np.int64)
    iou = compute_iou(to_pixels(sample.labels, size), detections.xyxy)
    priority = np.where(iou >= MATCH_IOU, iou + (label_classes[:, None] == detections.class_id), 0).astype(np.float32)
    rows, columns = match_greedily(priority)
    counts = Counter(zip(label_classes[rows].tolist(), detections.class_id[columns].tolist(), strict=True))
    counts.update((class_id, BACKGROUND) for class_id in np.delete(label_classes, rows).tolist())
    counts.update((BACKGROUND, class_id) for class_id in np.delete(detections.class_id, columns).tolist())
    return counts
