"""Matching keypoints with labels, by COCO's rules."""

import numpy as np

from exporter.core.boxes import Floats, Size
from exporter.core.detections import Detections
from exporter.core.keypoints import BOX_AREA_FRACTION, compute_oks, get_default_sigmas
from exporter.data.labels import Sample, to_pixels
from exporter.evaluation.metrics import Matches, match_by_similarity

_MAX_DETECTIONS_PER_CLASS = 20
"""COCO's limit for an image. It is raised to the number of labels, if that is larger."""


def match_keypoints(sample: Sample, size: Size, detections: Detections, keypoints: Floats) -> Matches:
    """Match by OKS. A label with no labeled keypoint is ignored, and so is a detection near its box."""
    class_ids = detections.class_id
    class_ranks = np.tril(class_ids[:, None] == class_ids, -1).sum(axis=1)
    indices = np.flatnonzero(class_ranks < max(_MAX_DETECTIONS_PER_CLASS, len(sample.labels)))
    points, extent = keypoints[indices, :, :2], np.array(size[::-1], np.float32)
    boxes = to_pixels(np.vstack([sample.labels, sample.crowds]), size)
    similarity, is_ignored = np.zeros((len(indices), len(boxes))), np.ones(len(boxes), bool)
    for index, box in enumerate(boxes):
        label = sample.keypoints[index] if index < len(sample.keypoints) else None
        box_size, weights = box[2:] - box[:2], np.ones(points.shape[1], np.float32)
        offsets = points - points.clip(box[:2] - box_size, box[2:] + box_size)
        if label and label.points[:, 2].any():
            offsets, weights, is_ignored[index] = points - label.points[:, :2] * extent, label.points[:, 2], False
        area = label.area * extent.prod() if label else BOX_AREA_FRACTION * box_size.prod()
        sigmas = label.sigmas if label else get_default_sigmas(len(weights))
        similarity[:, index] = compute_oks(offsets, weights, np.asarray(area), sigmas)
    return match_by_similarity(sample, detections.keep_indices(indices), similarity, is_ignored)
