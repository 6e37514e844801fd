"""Stage 5: the detections at the deployed thresholds, matched one to one."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from exporter.core.boxes import Floats, Ints
from exporter.core.detections import Detections
from exporter.core.error_text import format_with_limit
from exporter.core.nms import Thresholds
from exporter.evaluation.matching import compute_class_iou, match_greedily
from exporter.evaluation.metrics import AREA_RANGES
from exporter.evaluation.tolerances import Tolerances
from exporter.parity.case import Case
from exporter.parity.count_checks import check_count, compute_max_count
from exporter.parity.image_result import THRESHOLD_MARGIN, ImageResult
from exporter.parity.missed_labels import MISS_REASONS, find_detected_labels
from exporter.parity.nms_ties import find_kept_candidate, is_tie
from exporter.parity.verdict import DETECTIONS, MAX_LISTED_LABELS
from exporter.reports.stages import Cell, Check, Stage, Table

_WORST_IMAGE_COUNT = 6
_SIZE_NAMES = tuple(AREA_RANGES)


@dataclass
class _MatchStatistics:
    events: Counter[str] = field(default_factory=Counter)
    iou_error: float = 0
    score_error: float = 0

    def compute_mean_errors(self) -> tuple[float, float]:
        matched = max(1, self.events["matched"])
        return self.iou_error / matched, self.score_error / matched


@dataclass(frozen=True, eq=False)
class Disagreement:
    """The reference's and the model's detections for one image, in source pixels."""

    case: Case
    expected: Detections
    actual: Detections
    lost: int
    extra: int
    drift: float


class DetectionAccumulator:
    def __init__(self, names: Sequence[str], thresholds: Thresholds) -> None:
        self._names, self._thresholds = names, thresholds
        self._overall = _MatchStatistics()
        self._by_class: dict[int, _MatchStatistics] = defaultdict(_MatchStatistics)
        self._by_size: dict[int, _MatchStatistics] = defaultdict(_MatchStatistics)
        self._missed: list[tuple[int, str, str, str]] = []
        self._missed_counts: Counter[int] = Counter()
        self._tie_counts: Counter[str] = Counter()
        self._nms_swaps: list[tuple[float, float]] = []
        """For each pair where NMS kept a neighboring row: the IoU and score errors that are due to that choice."""
        self._image_count = 0
        self.worst: list[Disagreement] = []
        self.hidden_flip_limit = 0.0
        """For a model that outputs nothing below its threshold: an unmatched detection up to this is a flip."""

    def add_image(self, case: Case, actual: ImageResult, expected: ImageResult, reasons: Ints) -> None:
        self._image_count += 1
        previous_events = self._overall.events.copy()
        drift = self._record_matches(case, actual, expected)
        events = self._overall.events - previous_events
        expected_detections, actual_detections = (self._restore_deployed(case, side) for side in (expected, actual))
        if len(expected_detections) or len(actual_detections):
            self.worst.append(
                Disagreement(case, expected_detections, actual_detections, events["lost"], events["extra"], drift)
            )
            self.worst.sort(key=lambda image: (-image.lost - image.extra, -image.drift))
            del self.worst[_WORST_IMAGE_COUNT:]
        boxes = case.letterbox.to_source(case.boxes)
        for label in np.flatnonzero(~find_detected_labels(actual, case, self._thresholds)):
            reason, name = int(reasons[label]), self._names[int(case.sample.labels[label, 0])]
            self._missed_counts[reason] += 1
            if self._missed_counts[reason] <= MAX_LISTED_LABELS:
                self._missed.append((reason, str(case.sample.image), name, _format_box(boxes[label])))

    def make_stage(self, limits: Tolerances) -> Stage:
        events = self._overall.events
        findings, tables = self._summarize_missed_objects()
        if not events:
            return Stage(
                DETECTIONS, f"Neither side finds anything above {self._thresholds.conf_thres}", [], findings, tables
            )
        total = events["matched"] + events["lost"]
        # Rounding rarely changes the result of NMS, so only as many swaps are excused as detections may be lost.
        swaps = heapq.nlargest(int(min(total, compute_max_count(limits.lost_share, total))), self._nms_swaps)
        swap_errors = np.sum([(0, 0), *swaps], axis=0) / max(1, events["matched"])
        iou_error, score_error = np.maximum(self._overall.compute_mean_errors() - swap_errors, 0).tolist()
        checks = [
            *(
                check_count(
                    f"{event} detections",
                    events[event],
                    total,
                    fraction,
                    self._image_count,
                    tie_count=self._tie_counts[event],
                    is_loss=event == "lost",
                )
                for event, fraction in (("lost", limits.lost_share), ("extra", limits.extra_share))
            ),
            Check("mean IoU error", iou_error, limits.mean_iou_error),
            Check("mean score error", score_error, limits.mean_score_error),
        ]
        lost, extra = (format_with_limit(check.value, check.limit, f" {check.name.split()[0]}") for check in checks[:2])
        summary = f"Reproduces {events['matched']} of PyTorch's {total} detections: "
        summary += f"{lost}, {extra}, {events['flipped']} threshold flips"
        if tie_count := int(events["lost"] + events["extra"] - checks[0].value - checks[1].value):
            summary += f", {tie_count} ties in NMS"
        by_size = _build_table(
            "size", {_SIZE_NAMES[index]: statistics for index, statistics in sorted(self._by_size.items())}.items()
        )
        by_class = _build_table(
            "class", [(self._names[index], statistics) for index, statistics in sorted(self._by_class.items())]
        )
        return Stage(DETECTIONS, summary, checks, findings, [by_size, by_class, *tables])

    def _record_matches(self, case: Case, actual_result: ImageResult, expected_result: ImageResult) -> float:
        """Record an event for each detection. Return the largest IoU or score error of a matched pair."""
        actual, expected = actual_result.relaxed_detections, expected_result.relaxed_detections
        is_actual_deployed = actual_result.get_deployed_mask(self._thresholds)
        is_expected_deployed = expected_result.get_deployed_mask(self._thresholds)
        overlap = compute_class_iou(expected.xyxy, expected.class_id, actual.xyxy, actual.class_id)
        actual_indices = dict(zip(*(side.tolist() for side in match_greedily(overlap)), strict=True))
        paired_indices, drift, candidates = set(), 0.0, expected_result.candidates
        for index, is_deployed in enumerate(is_expected_deployed):
            actual_index = actual_indices.get(index)
            if actual_index is not None:
                score_error = abs(float(expected.confidence[index] - actual.confidence[actual_index]))
                if is_deployed and is_actual_deployed[actual_index]:
                    iou_error = 1 - float(overlap[index, actual_index])
                    self._record_event(case, expected, index, "matched", iou_error, score_error)
                    paired_indices.add(actual_index)
                    drift = max(drift, score_error, iou_error)
                    if candidates and (errors := find_kept_candidate(actual, actual_index, candidates, iou_error)):
                        self._nms_swaps.append((iou_error - errors[0], score_error - errors[1]))
                    continue
                if is_deployed != is_actual_deployed[actual_index] and score_error <= THRESHOLD_MARGIN:
                    self._record_event(case, expected, index, "flipped")
                    paired_indices.add(actual_index)
                    continue
            if is_deployed and actual_index is None and expected.confidence[index] <= self.hidden_flip_limit:
                self._record_event(case, expected, index, "flipped")
            elif is_deployed:
                self._record_event(case, expected, index, "lost")
                self._tie_counts["lost"] += is_tie(expected, index, actual, self._thresholds)
        for index in set(np.flatnonzero(is_actual_deployed).tolist()) - paired_indices:
            self._record_event(case, actual, index, "extra")
            self._tie_counts["extra"] += is_tie(actual, index, expected, self._thresholds)
        return drift

    def _restore_deployed(self, case: Case, result: ImageResult) -> Detections:
        """Return the detections of `result` that pass the deployed thresholds, in source pixels and without masks."""
        detections, is_deployed = result.relaxed_detections, result.get_deployed_mask(self._thresholds)
        boxes = case.letterbox.to_source(detections.xyxy[is_deployed])
        return Detections(boxes, detections.confidence[is_deployed], detections.class_id[is_deployed])

    def _record_event(
        self, case: Case, detections: Detections, index: int, event: str, iou_error: float = 0, score_error: float = 0
    ) -> None:
        x1, y1, x2, y2 = detections.xyxy[index].tolist()
        area = (x2 - x1) * (y2 - y1) / case.letterbox.gain**2
        size_index = sum(area >= limit for _, limit in AREA_RANGES.values())
        for statistics in (self._overall, self._by_class[int(detections.class_id[index])], self._by_size[size_index]):
            statistics.events[event] += 1
            statistics.iou_error += iou_error
            statistics.score_error += score_error

    def _summarize_missed_objects(self) -> tuple[list[str], list[Table]]:
        if not self._missed:
            return [], []
        counts = self._missed_counts
        rows: list[tuple[Cell, ...]] = [(*cells, MISS_REASONS[reason]) for reason, *cells in sorted(self._missed)]
        causes = "; ".join(f"{MISS_REASONS[reason]} ({count})" for reason, count in sorted(counts.items()))
        return [f"{counts.total()} labeled objects were missed by the export: {causes}"], [
            Table("Missed objects", ("Image", "Class", "Box", "Reason"), rows)
        ]


def _build_table(kind: str, groups: Iterable[tuple[str, _MatchStatistics]]) -> Table:
    events = ("matched", "lost", "extra", "flipped")
    rows: list[tuple[Cell, ...]] = [
        (name, *(statistics.events[event] for event in events), *statistics.compute_mean_errors())
        for name, statistics in groups
    ]
    return Table(f"By {kind}", (kind.title(), *map(str.title, events), "Mean IoU error", "Mean score error"), rows)


def _format_box(box: Floats) -> str:
    return " ".join(f"{value:.0f}" for value in box)
