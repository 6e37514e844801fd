"""Merging the detections of overlapping regions, so that each object comes out once and whole.

Two regions see the same part of an object in the area that they share. So two boxes are one object if they overlap
well once both are clipped to that area, however much of it either region cuts off.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from exporter.core.boxes import Floats, Ints, Size, compute_iou
from exporter.core.detections import Detections, concatenate_detections
from exporter.core.masks import Mask
from exporter.core.rotated_boxes import fit_rotated_boxes, to_polygons

Region = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels of the image."""

_MIN_IOU = 0.5
_SEAM_MARGIN = 4
"""A box that ends within this many pixels of a seam may be cut by it."""


def merge_tiles(parts: Sequence[Detections], regions: Sequence[Region], agnostic: bool) -> Detections:
    """Return detections in pixels of the image, from `parts` in those of `regions`. The first region is the image."""
    if len(parts) == 1:
        return parts[0]
    size, bounds = (regions[0][3], regions[0][2]), np.array(regions, np.float32)
    tiles = (_translate_detections(part, region, size) for part, region in zip(parts[1:], regions[1:], strict=True))
    detections, counts = concatenate_detections([parts[0], *tiles]), list(map(len, parts))
    region_indices = np.repeat(np.arange(len(parts)), counts)
    interiors = bounds + np.where(bounds == bounds[0], -np.inf, _SEAM_MARGIN).astype(np.float32) * (1, 1, -1, -1)
    is_whole = _are_inside(detections.xyxy, interiors[region_indices])
    classes = np.zeros_like(detections.class_id) if agnostic else detections.class_id
    pairs = _find_pairs(detections.xyxy, classes, np.split(np.arange(len(classes)), np.cumsum(counts)[:-1]), bounds)
    merged = []
    for group in _group_pairs(pairs, region_indices):
        members = group[np.argsort(-detections.confidence[group], kind="stable")]
        if is_whole[members].any():
            # A tile shows an object at full resolution, so its box is preferred to the whole image's.
            index = min(members[is_whole[members]], key=lambda index: region_indices[index] == 0)
            merged.append(replace(detections[index], confidence=detections.confidence[members[:1]]))
        elif len(members) > 1:
            merged.append(_join_fragments(detections[members]))
        elif not _are_inside(detections.xyxy[members], interiors[1:]).any():  # or another tile saw all of it
            merged.append(detections[members])
    result = concatenate_detections([detections[:0], *merged])
    return result[np.argsort(-result.confidence, kind="stable")]


def _are_inside(boxes: Floats, bounds: Floats) -> NDArray[np.bool_]:
    return np.asarray((boxes[:, :2] >= bounds[:, :2]).all(axis=1) & (boxes[:, 2:] <= bounds[:, 2:]).all(axis=1))


def _translate_detections(detections: Detections, region: Region, size: Size) -> Detections:
    def translate_points(values: Floats | None) -> Floats | None:
        return None if values is None else values + np.pad(np.array(region[:2], np.float32), (0, values.shape[-1] - 2))

    return replace(
        detections,
        xyxy=detections.xyxy + np.array(region[:2] * 2, np.float32),
        masks=tuple(mask.translate_to((region[1], region[0]), size) for mask in detections.masks),
        keypoints=translate_points(detections.keypoints),
        xywhr=translate_points(detections.xywhr),
    )


def _find_pairs(
    boxes: Floats, classes: Ints, indices: Sequence[Ints], bounds: Floats
) -> Iterator[tuple[float, int, int]]:
    """Yield the IoU and the indices of the boxes of one class that agree. `indices` has those of each region."""
    for first, first_bounds in enumerate(bounds):
        starts, ends = np.maximum(first_bounds[:2], bounds[:, :2]), np.minimum(first_bounds[2:], bounds[:, 2:])
        for second in np.flatnonzero((starts < ends).all(axis=1) & (np.arange(len(bounds)) > first)).tolist():
            sides = []
            for region in (first, second):
                clipped = boxes[indices[region]].clip(np.tile(starts[second], 2), np.tile(ends[second], 2))
                is_visible = (clipped[:, 2:] > clipped[:, :2]).all(axis=1)
                sides.append((indices[region][is_visible], clipped[is_visible]))
            (rows, row_boxes), (columns, column_boxes) = sides
            iou = compute_iou(row_boxes, column_boxes) * (classes[rows, None] == classes[columns])
            for row, column in np.argwhere(iou > _MIN_IOU).tolist():
                yield float(iou[row, column]), int(rows[row]), int(columns[column])


def _group_pairs(pairs: Iterator[tuple[float, int, int]], region_indices: Ints) -> list[Ints]:
    """Join `pairs` by descending IoU. A region's own detections have passed NMS, so a group has one of them at most."""
    groups = [{region: index} for index, region in enumerate(region_indices.tolist())]
    for _, first, second in sorted(pairs, reverse=True):
        if groups[first].keys().isdisjoint(groups[second]):
            union = groups[first] | groups[second]
            for index in union.values():
                groups[index] = union
    return [np.array(list(group.values())) for index, group in enumerate(groups) if index == min(group.values())]


def _join_fragments(fragments: Detections) -> Detections:
    """Return the union of one object's `fragments`, with the confidence and the class of the first."""
    xyxy = np.hstack([fragments.xyxy[:, :2].min(axis=0), fragments.xyxy[:, 2:].max(axis=0)])[None]
    joined = replace(fragments[0], xyxy=xyxy, masks=(Mask.from_union(fragments.masks),) if fragments.masks else ())
    if fragments.xywhr is not None:
        joined = replace(joined, xywhr=fit_rotated_boxes([to_polygons(fragments.xywhr).reshape(-1, 2)]))
    if (keypoints := fragments.keypoints) is not None and keypoints.shape[2] == 3:
        best_fragments = keypoints[..., 2].argmax(axis=0)
        joined = replace(joined, keypoints=keypoints[best_fragments, np.arange(keypoints.shape[1])][None])
    return joined
