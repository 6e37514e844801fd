"""Non-maximum suppression of the candidates that `filter_rows` returns.

The contract:

- Candidates are visited by falling confidence, ties in row order. One is kept unless its IoU with a kept box of its
  class (of any class, if agnostic) is strictly above `iou_thres`.
- The first `max_det` kept boxes are the result. There is no other cap, and no time limit.

A one-to-one head needs no NMS. Its result is the first `max_det` pairs of row and class, or if agnostic of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Ints, compute_iou
from exporter.core.candidates import Candidates, filter_rows
from exporter.core.detections import Detections
from exporter.core.output_spec import OutputSpec
from exporter.errors import InputError

_BLOCK_SIZE = 256


@dataclass(frozen=True)
class Thresholds:
    conf_thres: float = 0.25
    iou_thres: float = 0.45
    max_det: int = 1000
    classes: tuple[int, ...] | None = None
    agnostic_nms: bool = False
    multi_label: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, value in (("conf_thres", self.conf_thres), ("iou_thres", self.iou_thres)):
            if not 0 <= value <= 1:
                raise InputError(f"{name} must be between 0 and 1, got {value}")
        if self.max_det < 1:
            raise InputError(f"max_det must be at least 1, got {self.max_det}")

    @classmethod
    def from_defaults(cls, defaults: object, **overrides: Any) -> "Thresholds":
        """Return `defaults`, an `Nms` or None, updated with the `overrides` that are not None."""
        return cls(
            **(vars(defaults) if defaults else {})
            | {name: value for name, value in overrides.items() if value is not None}
        )


class MultiLabelThresholds(Thresholds):
    """A row is a candidate once for each of its classes above `conf_thres`, as mAP needs."""

    multi_label = True


VALIDATION = Thresholds(conf_thres=0.001, iou_thres=0.6, max_det=300)
"""The thresholds that mAP is measured at."""


def select_detections(rows: Floats, spec: OutputSpec, thresholds: Thresholds) -> Detections:
    """Return one image's boxes after the score filter and NMS, in input pixels."""
    return select_candidates(rows, spec, thresholds).to_detections()


def select_candidates(
    rows: Floats,
    spec: OutputSpec,
    thresholds: Thresholds,
    *,
    multi_label: bool = False,
    suppress: Callable[[Candidates, Thresholds], Ints] | None = None,
) -> Candidates:
    """Like `select_detections`, but keep the row index of each box. `multi_label` is as in `filter_rows`.

    `suppress` replaces `apply_nms`, for a task whose overlap depends on more than the box.
    """
    if spec.suppression == "top_k":
        multi_label = not thresholds.agnostic_nms
    candidates = filter_rows(rows, spec, thresholds.conf_thres, thresholds.classes, multi_label=multi_label)
    if spec.suppression in ("greedy", "matrix"):
        return candidates[suppress(candidates, thresholds) if suppress else apply_nms(candidates, thresholds)]
    return candidates[np.arange(min(thresholds.max_det, len(candidates.confidence)))]


def truncate_detections(detections: Detections, thresholds: Thresholds) -> Detections:
    """Apply a stricter `conf_thres` and `max_det`. In NMS, a box never affects a more confident one."""
    return detections.keep_first(min(thresholds.max_det, int((detections.confidence > thresholds.conf_thres).sum())))


def apply_nms(candidates: Candidates, thresholds: Thresholds) -> Ints:
    """Return the indices of the candidates that are kept."""
    return np.array(_suppress_greedily(candidates.xyxy, get_nms_groups(candidates, thresholds), thresholds), np.int64)


def get_nms_groups(candidates: Candidates, thresholds: Thresholds) -> Ints:
    """Return a value per candidate. Only those with equal values suppress each other."""
    return np.zeros_like(candidates.class_id) if thresholds.agnostic_nms else candidates.class_id


def _suppress_greedily(boxes: Floats, groups: Ints, thresholds: Thresholds) -> list[int]:
    """Return the kept indices of sorted `boxes`. They are processed in blocks, so memory does not grow with them."""

    def find_overlaps(first: Ints, second: Ints) -> NDArray[np.bool_]:
        same_group = np.equal(groups[first, None], groups[second])
        return np.asarray((compute_iou(boxes[first], boxes[second]) > thresholds.iou_thres) & same_group)

    selected_indices: list[int] = []
    for start in range(0, len(boxes), _BLOCK_SIZE):
        block: Ints = np.arange(start, min(start + _BLOCK_SIZE, len(boxes)), dtype=np.int64)
        if selected_indices:
            block = block[~find_overlaps(np.array(selected_indices), block).any(axis=0)]
        suppressed = np.zeros(len(block), bool)
        block_overlaps = find_overlaps(block, block)
        for position, index in enumerate(block.tolist()):
            if not suppressed[position]:
                selected_indices.append(index)
                if len(selected_indices) == thresholds.max_det:
                    return selected_indices
                suppressed |= block_overlaps[position]
    return selected_indices
