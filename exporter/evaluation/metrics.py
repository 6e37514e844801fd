"""COCO's mean average precision.

faster-coco-eval computes the IoUs. Matching and accumulation are implemented here, because its public interface has
neither per-detection outcomes nor the per-image weights that a bootstrap needs. `Matches` takes a few kilobytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from faster_coco_eval.core import mask as coco_mask
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Ints, Size
from exporter.core.detections import Detections
from exporter.data.labels import Sample, to_pixels

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
ANY_AREA = 0.0, np.inf
AREA_RANGES = {"small": (0.0, 32.0**2), "medium": (32.0**2, 96.0**2), "large": (96.0**2, np.inf)}
"""COCO's object sizes, in source pixels."""
MISS, HIT, IGNORED = 0, 1, 2
_THRESHOLD_BITS = 1 << np.arange(len(IOU_THRESHOLDS))
_RESAMPLE_COUNT, _RESAMPLE_BATCH_SIZE = 200, 20

Reals = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Matches:
    """One image's detections by descending confidence, with the outcome of each at each IoU threshold."""

    class_id: Ints
    confidence: Floats
    outcome: NDArray[np.uint8]
    label_classes: Ints


@dataclass(frozen=True)
class Accuracy:
    map50: float
    map50_95: float
    by_class: dict[int, tuple[float, float]]
    """AP50 and AP50-95 of each class that has labels."""

    @property
    def fitness(self) -> float:
        return 0.1 * self.map50 + 0.9 * self.map50_95


def match_detections(sample: Sample, size: Size, detections: Detections) -> Matches:
    """Match `detections`, in pixels of an image of `size`, to its labels by the IoU of their boxes."""
    return match_in_area_ranges(sample, size, detections, [ANY_AREA])[0]


def match_in_area_ranges(
    sample: Sample, size: Size, detections: Detections, area_ranges: Sequence[tuple[float, float]]
) -> list[Matches]:
    """Match once for each range of box areas. Labels and unmatched detections outside it are ignored."""
    labels = np.vstack([sample.labels, sample.crowds])
    boxes, label_boxes = _to_xywh(detections.xyxy), _to_xywh(to_pixels(labels, size))
    iou = np.zeros((len(boxes), len(labels)))
    if iou.size:
        iou = coco_mask.iou(boxes, label_boxes, get_crowd_mask(sample).tolist())
    areas, label_areas, results = boxes[:, 2:].prod(axis=1), label_boxes[:, 2:].prod(axis=1), []
    areas[(areas < 0) & ~np.isin(detections.class_id, labels[:, 0])] = 0  # as in faster-coco-eval
    for low, high in area_ranges:
        matches = match_by_similarity(sample, detections, iou, (label_areas < low) | (label_areas > high))
        matches.outcome[((areas < low) | (areas > high))[:, None] & (matches.outcome == MISS)] = IGNORED
        results.append(matches)
    return results


def get_crowd_mask(sample: Sample) -> NDArray[np.bool_]:
    """Return which of a sample's labels, followed by its crowds, are crowds."""
    return np.arange(len(sample.labels) + len(sample.crowds)) >= len(sample.labels)


def get_label_classes(sample: Sample) -> Ints:
    """Return the classes of a sample's labels, then those of its crowds."""
    return np.concatenate([sample.labels[:, 0], sample.crowds[:, 0]]).astype(np.int64)


def match_by_similarity(
    sample: Sample,
    detections: Detections,
    similarity: NDArray[np.floating],
    is_ignored: NDArray[np.bool_] | None = None,
) -> Matches:
    """Apply COCO's greedy matching to `similarity`, [detections, labels and then crowds], at all thresholds at once.

    A detection takes the most similar unmatched label of its class, the last of equals. If there is none, it may take
    an ignored label or a crowd, which is never used up, and then does not count. A set of thresholds is a bit mask, so
    the loop has one step per overlapping pair.
    """
    label_classes, is_crowd = get_label_classes(sample), get_crowd_mask(sample)
    is_ignored = is_crowd if is_ignored is None else is_ignored | is_crowd
    rows, columns = np.nonzero((similarity >= IOU_THRESHOLDS[0]) & (detections.class_id[:, None] == label_classes))
    order = np.lexsort((-columns, -similarity[rows, columns], is_ignored[columns], rows))
    rows, columns = rows[order], columns[order]
    pair_bits = (similarity[rows, columns, None] >= IOU_THRESHOLDS) @ _THRESHOLD_BITS
    detection_bits, hit_bits, label_bits = [0] * len(detections), [0] * len(detections), [0] * len(label_classes)
    for row, column, bits in zip(rows.tolist(), columns.tolist(), pair_bits.tolist(), strict=True):
        matched_bits = bits & ~(detection_bits[row] | label_bits[column])
        detection_bits[row] |= matched_bits
        if not is_ignored[column]:
            hit_bits[row] |= matched_bits
        if not is_crowd[column]:
            label_bits[column] |= matched_bits
    is_hit, is_matched = (np.array(bits, np.int64)[:, None] & _THRESHOLD_BITS for bits in (hit_bits, detection_bits))
    outcome = np.where(is_hit, HIT, np.where(is_matched, IGNORED, MISS)).astype(np.uint8)
    return Matches(detections.class_id, detections.confidence, outcome, label_classes[~is_ignored])


def compute_accuracy(images: Sequence[Matches]) -> Accuracy:
    unit_weights = np.ones((1, len(images)))
    by_class = {}
    for group in _group_by_class(images):
        (precision,) = group.compute_average_precision(unit_weights)
        by_class[group.class_id] = float(precision[0]), float(precision.mean())
    map50, map50_95 = np.mean(list(by_class.values()), axis=0).tolist() if by_class else (0.0, 0.0)
    return Accuracy(map50, map50_95, by_class)


def compute_precision_curves(images: Sequence[Matches]) -> Reals:
    """Return the precision at each of `RECALLS` and IoU 0.5, for each class that has labels."""
    curves = []
    for group in _group_by_class(images):
        recall, precision = (values[0, :, 0] for values in group.compute_curve(np.ones((1, len(images)))))
        curves.append(np.append(precision, 0)[np.searchsorted(recall, RECALLS)])
    return np.array(curves)


def compute_precision_curve(images: Sequence[Matches]) -> Reals:
    """Return the mean of `compute_precision_curves`."""
    return np.asarray(compute_precision_curves(images).mean(axis=0))


def iterate_resample_weights(image_count: int) -> Iterator[Reals]:
    """Yield batches of bootstrap resamples as [resamples, images]. They are seeded, so that results can be paired."""
    random, probabilities = np.random.default_rng(0), np.full(image_count, 1 / image_count)
    for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE):
        yield random.multinomial(image_count, probabilities, _RESAMPLE_BATCH_SIZE).astype(float)


def resample_map(images: Sequence[Matches]) -> tuple[Reals, Reals]:
    """Return each resample's mAP50-95, and its AP by class. That is NaN for a class that the resample lacks."""
    groups, batches = list(_group_by_class(images)), []
    for weights in iterate_resample_weights(len(images)):
        precision = np.array([group.compute_average_precision(weights).mean(axis=1) for group in groups])
        precision[np.array([~weights[:, group.label_images].any(axis=1) for group in groups], bool)] = np.nan
        batches.append(precision.reshape(len(groups), len(weights)).T)
    by_class = np.vstack(batches)
    return np.nansum(by_class, axis=1) / np.maximum(np.isfinite(by_class).sum(axis=1), 1), by_class


def compute_interval(differences: Reals) -> tuple[float, float]:
    """Return the 95% interval of resampled `differences`."""
    low, high = np.quantile(differences, [0.025, 0.975]).tolist()
    return low, high


def bootstrap_map_difference(first: Sequence[Matches], second: Sequence[Matches]) -> tuple[float, float]:
    """Return a paired 95% bootstrap interval for the mAP50-95 of `second` minus that of `first`."""
    return compute_interval(resample_map(second)[0] - resample_map(first)[0])


def _to_xywh(corners: Floats) -> Reals:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(np.float64)


@dataclass(frozen=True, eq=False)
class _ClassMatches:
    """One class's matches over all images. `weights` are [resamples, images]: the multiplicity of each image."""

    class_id: int
    label_images: Ints
    detection_images: Ints
    """The image index of each detection, by descending confidence."""
    matched_indices: Ints
    """The detections that are a hit or ignored at any threshold."""
    outcome: NDArray[np.uint8]

    def compute_curve(self, weights: Reals) -> tuple[Reals, Reals]:
        """Return the recall and the interpolated precision, each [resamples, matched detections, thresholds]."""
        detection_weights, matched = weights[:, self.detection_images], self.matched_indices
        hit_counts, ignored_counts = (
            (detection_weights[:, matched, None] * (self.outcome == kind)).cumsum(axis=1) for kind in (HIT, IGNORED)
        )
        precision = hit_counts / np.maximum(detection_weights.cumsum(axis=1)[:, matched, None] - ignored_counts, 1)
        label_counts = np.maximum(weights[:, self.label_images].sum(axis=1), 1)
        return hit_counts / label_counts[:, None, None], np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]

    def compute_average_precision(self, weights: Reals) -> Reals:
        recall, precision = self.compute_curve(weights)
        point_counts = np.diff(np.searchsorted(RECALLS, recall, side="right"), axis=1, prepend=0)
        return np.asarray((precision * point_counts).sum(axis=1) / len(RECALLS))


def _group_by_class(images: Sequence[Matches]) -> Iterator[_ClassMatches]:
    label_classes = np.concatenate([matches.label_classes for matches in images])
    label_images = np.repeat(np.arange(len(images)), [len(matches.label_classes) for matches in images])
    class_ids, confidence, outcome = (
        np.concatenate([getattr(matches, name) for matches in images]) for name in ("class_id", "confidence", "outcome")
    )
    detection_images = np.repeat(np.arange(len(images)), [len(matches.class_id) for matches in images])
    for class_id in np.unique(label_classes).tolist():
        rows = np.flatnonzero(class_ids == class_id)
        rows = rows[np.argsort(-confidence[rows], kind="stable")]
        matched = np.flatnonzero(outcome[rows].any(axis=1))
        yield _ClassMatches(
            class_id, label_images[label_classes == class_id], detection_images[rows], matched, outcome[rows[matched]]
        )
