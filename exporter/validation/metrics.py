"""The scores of detectors and of classifiers, both from each image's `Matches`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from exporter.core.boxes import Ints
from exporter.core.detections import Detections
from exporter.core.output_spec import Nms
from exporter.data.labels import Sample
from exporter.evaluation.metrics import HIT, Matches, Reals, compute_accuracy, iterate_resample_weights, resample_map
from exporter.validation.results import Scores


class Metric(Protocol):
    primary: str
    """The score that models are compared by."""
    error_confidence: float
    """The threshold at which errors are counted and drawn."""

    def compute_scores(self, images: Sequence[Matches]) -> tuple[Scores, dict[int, Scores]]:
        """Return the overall scores, and those of each class that has labels, in order of id."""

    def resample_scores(self, images: Sequence[Matches]) -> tuple[Reals, Reals]:
        """Return the primary score of each bootstrap resample, overall and by class, as `resample_map` does."""


class MeanAveragePrecision:
    primary, error_confidence = "mAP50-95", Nms.conf_thres

    def compute_scores(self, images: Sequence[Matches]) -> tuple[Scores, dict[int, Scores]]:
        accuracy, names = compute_accuracy(images), ("mAP50", self.primary)
        by_class = {class_id: dict(zip(names, values, strict=True)) for class_id, values in accuracy.by_class.items()}
        return dict(zip(names, (accuracy.map50, accuracy.map50_95), strict=True)), by_class

    def resample_scores(self, images: Sequence[Matches]) -> tuple[Reals, Reals]:
        return resample_map(images)


class TopKAccuracy:
    """For the results of `match_top_classes`."""

    primary, error_confidence = "Top-1", 0.0

    def compute_scores(self, images: Sequence[Matches]) -> tuple[Scores, dict[int, Scores]]:
        labels, hits = _stack_classifications(images)

        def to_scores(class_hits: Reals) -> Scores:
            return dict(zip((self.primary, "Top-5"), class_hits.mean(axis=0).tolist(), strict=True))

        return to_scores(hits), {label: to_scores(hits[labels == label]) for label in np.unique(labels).tolist()}

    def resample_scores(self, images: Sequence[Matches]) -> tuple[Reals, Reals]:
        labels, hits = _stack_classifications(images)
        class_indices = np.unique(labels, return_inverse=True)[1]
        resamples = [weights for batch in iterate_resample_weights(len(images)) for weights in batch]
        hit_counts, label_counts = (
            np.array([np.bincount(class_indices, weights * factor) for weights in resamples])
            for factor in (hits[:, 0], 1)
        )
        return hit_counts.sum(axis=1) / len(images), hit_counts / np.where(label_counts, label_counts, np.nan)


def match_top_classes(sample: Sample, top_classes: Detections) -> Matches:
    """Return the best class as the only detection. Its two outcomes are those of top-1 and of top-5."""
    label_classes = sample.labels[:, 0].astype(np.int64)
    is_correct = top_classes.class_id == label_classes[0]
    outcome = HIT * np.array([[is_correct[0], is_correct.any()]], np.uint8)
    return Matches(top_classes.class_id[:1], top_classes.confidence[:1], outcome, label_classes)


def _stack_classifications(images: Sequence[Matches]) -> tuple[Ints, Reals]:
    labels = np.concatenate([matches.label_classes for matches in images])
    return labels, (np.vstack([matches.outcome for matches in images]) == HIT).astype(float)
