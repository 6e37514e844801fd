"""Matching masks with labels."""

from typing import Any

import numpy as np
from faster_coco_eval.core import mask as coco_mask

from exporter.core.boxes import Size
from exporter.core.detections import Detections
from exporter.data.labels import Sample, to_pixels
from exporter.evaluation.metrics import Matches, get_crowd_mask, get_label_classes, match_by_similarity


def match_masks(sample: Sample, size: Size, detections: Detections) -> Matches:
    """Match by the IoU of masks. Every label of `sample` must have an outline."""
    label_classes, is_crowd = get_label_classes(sample), get_crowd_mask(sample)
    iou, segmentations = np.zeros((len(detections), len(label_classes))), _make_segmentations(sample, size)
    for class_id in np.intersect1d(label_classes, detections.class_id).tolist():
        rows, columns = np.flatnonzero(detections.class_id == class_id), np.flatnonzero(label_classes == class_id)
        iou[np.ix_(rows, columns)] = coco_mask.iou(
            [detections.masks[row].rle() for row in rows],
            [coco_mask.segmToRle(segmentations[column], size[1], size[0]) for column in columns],
            is_crowd[columns].tolist(),
        )
    return match_by_similarity(sample, detections, iou)


def _make_segmentations(sample: Sample, size: Size) -> list[Any]:
    """Return COCO's `segmentation` value for each label, then for each crowd. A crowd's mask is its box."""
    outlines = [
        dict(outline)
        if isinstance(outline, dict)
        else [(polygon * size[::-1]).ravel().tolist() for polygon in outline or ()]
        for outline in sample.outlines
    ]
    crowds = to_pixels(sample.crowds, size).tolist()
    return [*outlines, *([[x1, y1, x2, y1, x2, y2, x1, y2]] for x1, y1, x2, y2 in crowds)]
