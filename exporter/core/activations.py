"""Activation functions on NumPy arrays."""

import numpy as np

from exporter.core.boxes import Floats


def sigmoid(logits: Floats) -> Floats:
    with np.errstate(over="ignore"):
        values: Floats = np.reciprocal(np.float32(1) + np.exp(-logits))
    return values


def softmax(logits: Floats) -> Floats:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Floats = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities


def compute_min_logit(conf_thres: float) -> float:
    """Return a logit below which a sigmoid cannot exceed `conf_thres`. The margin is far wider than any rounding."""
    score = conf_thres * 0.999
    return float(np.log(score / (1 - score))) if score > 0 else -np.inf
