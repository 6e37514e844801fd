"""The checks of a model against minimum scores and against a baseline."""

from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist

import numpy as np

from exporter.core.boxes import Ints
from exporter.evaluation.metrics import Reals
from exporter.evaluation.sampling_error import estimate_required_images_for_map
from exporter.reports.stages import Cell, Check, Stage, Table
from exporter.validation.measurement import Measurement
from exporter.validation.metrics import MeanAveragePrecision
from exporter.validation.operating_points import count_errors
from exporter.validation.results import Requirements

_NAMED_CLASS_COUNT, _NAMED_IMAGE_COUNT, _LISTED_IMAGE_COUNT = 20, 5, 100
_FALSE_ALARM_RATE = 0.025
"""For all classes together: the lower tail of one 95% interval."""


def check_minimums(model: Measurement, requirements: Requirements, names: Sequence[str]) -> Stage:
    primary, score, checks, findings = model.metric.primary, 100 * model.score, [], []
    summary = f"{primary} {score:.2f}"
    if (minimum := requirements.min_map) is not None:
        checks.append(Check(f"points of {primary} below the minimum", max(0, minimum - score), 0))
        summary += f" (minimum {minimum:g})"
    if (class_minimum := requirements.min_class_map) is not None:
        ranking = sorted((100 * scores[primary], names[class_id]) for class_id, scores in model.class_scores.items())
        low_classes = [f"{name} {points:.2f}" for points, name in ranking if points < class_minimum]
        checks.append(Check("classes below their minimum", len(low_classes), 0))
        summary += f"; lowest class {ranking[0][0]:.2f} (minimum {class_minimum:g})"
        findings += _list_items("Classes below their minimum", low_classes, _NAMED_CLASS_COUNT)
    return Stage(f"{model.name} against the minimum", summary, checks, findings)


def check_baseline(
    model: Measurement, baseline: Measurement, requirements: Requirements, names: Sequence[str], images: Sequence[Path]
) -> Stage:
    """An overall drop follows the parity gate's rule. A class fails only for a drop that chance cannot explain."""
    primary, difference, limit = model.metric.primary, model.compute_difference(baseline), requirements.max_map_drop
    required_images = estimate_required_images_for_map(
        -difference.change, (difference.low, difference.high), limit / 100, len(images)
    )
    overall = Check(f"drop in points of {primary}", max(0, -100 * difference.change), limit, required_images)
    class_checks = _check_classes(model, baseline, requirements.max_class_drop / 100)
    worse_ids = [class_id for class_id, check in class_checks.items() if check.failed]
    rows: dict[int, tuple[Cell, ...]] = {
        class_id: (
            names[class_id],
            int(model.image_counts[class_id]),
            *(100 * side.class_scores[class_id][primary] for side in (baseline, model)),
            -100 * check.value,
        )
        for class_id, check in class_checks.items()
    }

    def describe_classes(title: str, class_ids: list[int]) -> list[str]:
        texts = [
            f"{name} {before:.1f} to {after:.1f}" for name, _, before, after, _ in map(rows.__getitem__, class_ids)
        ]
        return _list_items(title, texts, _NAMED_CLASS_COUNT)

    title = f"Classes that lost more than {requirements.max_class_drop:g} points"
    findings = describe_classes(title, worse_ids)
    findings += describe_classes(
        f"{title}, which chance could explain",
        [class_id for class_id, check in class_checks.items() if check.required_images],
    )
    tables = [Table(f"{primary} by class", ("Class", "Images", "Baseline", "Model", "Change"), list(rows.values()))]
    if worse_ids or not overall.passed:
        image_rows = _find_worse_images(model, baseline, images, worse_ids if overall.passed else [])
        findings += _list_items(
            "Images with more errors",
            [f"{name} ({before} to {after})" for name, before, after in image_rows],
            _NAMED_IMAGE_COUNT,
        )
        tables.append(
            Table(
                "Missed labels and false detections", ("Image", "Baseline", "Model"), image_rows[:_LISTED_IMAGE_COUNT]
            )
        )
    summary = (
        f"{primary} {100 * model.score:.2f} against {100 * baseline.score:.2f} of {baseline.name}: "
        f"{difference}, limit {-limit:g}"
    )
    checks = [overall, Check("classes that got worse", len(worse_ids), 0)]
    return Stage(f"{model.name} against the baseline", summary, checks, findings, tables)


def _check_classes(model: Measurement, baseline: Measurement, limit: float) -> dict[int, Check]:
    """Return a check for each class, the largest drop first. The intervals have a Bonferroni correction.

    A class that a detector never predicts, even at the lowest confidence, is not lost by chance.
    """
    primary, checks = model.metric.primary, {}
    z_score = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / len(model.class_scores))
    margins = _correct_for_sample_size(z_score, model.image_counts[list(model.class_scores)]) * np.nanstd(
        model.resampled_scores[1] - baseline.resampled_scores[1], axis=0
    )
    predicted_ids = set(np.unique(np.concatenate([image.class_id for image in model.matches])).tolist())
    for (class_id, scores), margin in zip(model.class_scores.items(), margins.tolist(), strict=True):
        change, image_count = (
            scores[primary] - baseline.class_scores[class_id][primary],
            int(model.image_counts[class_id]),
        )
        required_images = estimate_required_images_for_map(
            -change, (change - margin, change + margin), limit, image_count
        )
        is_lost = isinstance(model.metric, MeanAveragePrecision) and class_id not in predicted_ids
        checks[class_id] = Check("drop", -change, limit, None if is_lost else required_images)
    return dict(sorted(checks.items(), key=lambda item: -item[1].value))


def _correct_for_sample_size(z_score: float, image_counts: Ints) -> Reals:
    """Approximate Student's quantile by its Cornish-Fisher series, and undo the bootstrap's low variance."""
    degrees = np.maximum(image_counts - 1, 1)
    return np.asarray(z_score * (1 + (z_score**2 + 1) / (4 * degrees)) * np.sqrt(1 + 1 / degrees))


def _find_worse_images(
    model: Measurement, baseline: Measurement, images: Sequence[Path], class_ids: list[int]
) -> list[tuple[Cell, ...]]:
    """Return each image that has more errors, with both counts, the largest increase first."""
    before, after = (
        np.array([sum(count_errors(matches, side.metric.error_confidence, class_ids)) for matches in side.matches])
        for side in (baseline, model)
    )
    indices = np.argsort(before - after, kind="stable")[: np.count_nonzero(after > before)]
    return [(str(images[index]), int(before[index]), int(after[index])) for index in indices]


def _list_items(title: str, items: Sequence[str], max_count: int) -> list[str]:
    """Return one finding, or none without `items`."""
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return [f"{title}: {', '.join(items[:max_count])}{remainder}"] if items else []
