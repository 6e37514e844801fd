"""Keypoint labels, and their similarity to predictions (OKS)."""

from dataclasses import dataclass

import numpy as np

from exporter.core.boxes import Floats

COCO_KEYPOINT_COUNT = 17
"""The nose, then left and right of the eyes, ears, shoulders, elbows, wrists, hips, knees and ankles."""
_COCO_SIGMAS = (0.026, *np.repeat([0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089], 2).tolist())
BOX_AREA_FRACTION = 0.53
"""An object's area, as a fraction of its box's, where no label gives it."""


@dataclass(frozen=True, eq=False)
class KeypointLabel:
    """One object's keypoints, normalized to the upright image."""

    points: Floats
    """Rows of x, y, and 1 if the keypoint is labeled or else 0."""
    area: float
    """The object's, as a fraction of the image."""
    sigmas: Floats


def get_default_sigmas(keypoint_count: int) -> Floats:
    """Return the deviation that OKS allows each keypoint, relative to the object's scale."""
    sigmas = _COCO_SIGMAS if keypoint_count == COCO_KEYPOINT_COUNT else [1 / keypoint_count] * keypoint_count
    return np.array(sigmas, np.float32)


def compute_oks(offsets: Floats, weights: Floats, areas: Floats, sigmas: Floats) -> Floats:
    """Return the weighted mean similarity of keypoints that are `offsets`, [..., keypoints, xy], from their labels."""
    similarity = np.exp(-np.square(offsets).sum(axis=-1) / (8 * np.square(sigmas) * (areas[..., None] + 1e-9)))
    return np.asarray((similarity * weights).sum(axis=-1) / np.maximum(weights.sum(axis=-1), 1e-9))
