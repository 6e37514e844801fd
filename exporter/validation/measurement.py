"""A model's matches on all images, with the statistics that are derived from them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from exporter.evaluation.metrics import Matches, Reals, compute_interval
from exporter.validation.metrics import Metric
from exporter.validation.operating_points import CONFIDENCES, ThresholdCurves
from exporter.validation.results import ClassResult, Difference


class Measurement:
    def __init__(self, name: str, metric: Metric, matches: Sequence[Matches]) -> None:
        self.name, self.metric, self.matches = name, metric, matches
        self.scores, self.class_scores = metric.compute_scores(matches)
        self.score = self.scores[metric.primary]
        self.instance_counts = np.bincount(np.concatenate([image.label_classes for image in matches]))
        self.image_counts = np.bincount(np.concatenate([np.unique(image.label_classes) for image in matches]))

    @cached_property
    def resampled_scores(self) -> tuple[Reals, Reals]:
        return self.metric.resample_scores(self.matches)

    @cached_property
    def curves(self) -> ThresholdCurves:
        return ThresholdCurves.from_matches(self.matches)

    def compute_difference(self, reference: "Measurement") -> Difference:
        interval = compute_interval(self.resampled_scores[0] - reference.resampled_scores[0])
        return Difference(reference.name, self.score - reference.score, *interval)

    def summarize_classes(self, names: Sequence[str], confidence: float) -> list[ClassResult]:
        """Return the result of all classes together, then that of each. `confidence` is one of `CONFIDENCES`."""
        column, curves = int(np.searchsorted(CONFIDENCES, confidence)), self.curves
        precision, recall, f1 = (np.vstack([values.mean(axis=0), values]) for values in vars(curves).values())
        rows = [("all", len(self.matches), self.instance_counts.sum(), self.scores)]
        rows += [
            (names[class_id], self.image_counts[class_id], self.instance_counts[class_id], scores)
            for class_id, scores in self.class_scores.items()
        ]
        return [
            ClassResult(
                name,
                int(image_count),
                int(instance_count),
                float(precision[index, column]),
                float(recall[index, column]),
                scores,
                float(f1[index].max()),
                float(CONFIDENCES[f1[index].argmax()]),
            )
            for index, (name, image_count, instance_count, scores) in enumerate(rows)
        ]
