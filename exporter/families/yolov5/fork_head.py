"""Infer a fork's head from its outputs, because its class name and attributes do not determine its decode."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exporter.core.activations import sigmoid
from exporter.core.boxes import Floats, Size
from exporter.evaluation.drift import LIMITS, find_tolerance_violations, measure_outputs
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.model.rebuild import UnsupportedModelError

_DECODE_MISMATCH = "its head does not decode as YOLOv5's does, so the exported decode would give wrong boxes"


def infer_fork_head(
    rows: Floats, levels: Sequence[Floats], prototypes: Floats | None, size: Size, num_classes: int
) -> tuple[Yolov5Head, list[int]]:
    """Infer the head that decodes one image's logits, [anchors, ny, nx, values] per level, into the fork's `rows`.

    Also return the indices of the columns that it keeps. Landmarks between objectness and the classes are omitted.
    """
    row_counts, row_length = [level[..., 0].size for level in levels], rows.shape[1]
    if {(len(level), level.shape[3]) for level in levels} != {(len(levels[0]), row_length)} or sum(row_counts) != len(
        rows
    ):
        raise UnsupportedModelError(
            f"{_DECODE_MISMATCH}: its rows have shape {rows.shape}, which is not one row per anchor and cell"
        )
    decoded = [
        level_rows.reshape(level.shape)
        for level_rows, level in zip(np.split(rows, np.cumsum(row_counts)), levels, strict=False)
    ]
    strides = tuple(size[0] // level.shape[1] for level in levels)
    head = Yolov5Head(strides, tuple(map(_measure_anchors, decoded, levels)), num_classes)
    if prototypes is not None:
        head = replace(head, num_masks=len(prototypes), mask_stride=size[0] // prototypes.shape[1])
    extra_count = row_length - head.row_length
    extra_columns = slice(OBJECTNESS + 1, OBJECTNESS + 1 + extra_count)
    landmark_checks = (
        _are_landmarks(level_rows[..., extra_columns], logits[..., extra_columns], anchors, stride)
        for level_rows, logits, anchors, stride in zip(decoded, levels, head.anchors, strides, strict=True)
    )
    if extra_count < 0 or (extra_count and not all(landmark_checks)):
        raise UnsupportedModelError(
            f"{_DECODE_MISMATCH}: it has {row_length} outputs per anchor for {num_classes} classes, and no landmarks"
        )
    kept_columns = [*range(extra_columns.start), *range(extra_columns.stop, row_length)]
    maps = [level[..., kept_columns].transpose(0, 3, 1, 2).reshape(-1, *level.shape[1:3]) for level in levels]
    masks = [] if prototypes is None else [prototypes]
    if head.get_grid_sizes(size) != [level.shape[1:3] for level in levels]:
        raise UnsupportedModelError(f"{_DECODE_MISMATCH}: its levels are not the input's size divided by a stride")
    drift = measure_outputs([head.decode_maps(maps), *masks], [rows[:, kept_columns], *masks], head, size)
    if violations := find_tolerance_violations(drift, LIMITS["fp32"]):
        raise UnsupportedModelError(f"{_DECODE_MISMATCH}: {violations}")
    return head, kept_columns


def _measure_anchors(decoded: Floats, logits: Floats) -> tuple[tuple[float, float], ...]:
    with np.errstate(all="ignore"):
        sizes = np.nanmedian(decoded[..., 2:4] / (2 * sigmoid(logits[..., 2:4])) ** 2, axis=(1, 2))
    return tuple((float(f"{width:.7g}"), float(f"{height:.7g}")) for width, height in sizes)


def _are_landmarks(decoded: Floats, logits: Floats, anchors: tuple[tuple[float, float], ...], stride: int) -> bool:
    """Return whether `decoded` is `logits` times the anchor plus the cell's corner, as for landmarks.

    Other values cannot be dropped: an angle, for example, changes the box.
    """
    if logits.shape[3] % 2:
        return False
    corners = np.indices(logits.shape[1:3])[::-1].transpose(1, 2, 0)[:, :, None] * stride
    points = logits.reshape(*logits.shape[:3], -1, 2) * np.array(anchors)[:, None, None, None] + corners
    return bool(np.allclose(points.reshape(decoded.shape), decoded, rtol=1e-4, atol=1e-2))
