"""Checking that the anchors match the labels, and refitting them if they do not."""

from dataclasses import replace

import torch
from torch import Tensor

from exporter.families.yolov5.head import Yolov5Head
from exporter.training.targets import compute_anchor_ratios

_MIN_MATCHED_FRACTION = 0.98
_MIN_SIZE_PIXELS = 2
"""Labels smaller than this on both sides cannot be learned, and would bias the anchors toward small sizes."""
_MAX_LABEL_COUNT, _CLUSTER_STEPS, _MUTATION_COUNT = 20_000, 30, 1000


def check_anchors(head: Yolov5Head, sizes: Tensor, anchor_t: float, seed: int) -> tuple[Yolov5Head, str]:
    """Return the head to train and a summary. `sizes` are the labels' widths and heights in input pixels."""
    current_anchors = torch.tensor(head.anchors, dtype=torch.float32).view(-1, 2)
    matched_before = compute_matched_fraction(sizes, current_anchors, anchor_t)
    summary = f"{matched_before:.1%} of labels match an anchor"
    usable_sizes = sizes[sizes.amax(dim=1) >= _MIN_SIZE_PIXELS]
    if matched_before > _MIN_MATCHED_FRACTION or not len(usable_sizes):
        return head, summary
    fitted_anchors = _fit_anchors(usable_sizes, len(current_anchors), anchor_t, torch.Generator().manual_seed(seed))
    matched_after = compute_matched_fraction(sizes, fitted_anchors, anchor_t)
    if matched_after <= matched_before:
        return head, f"{summary}, and refitting did no better"
    by_area = fitted_anchors[fitted_anchors.prod(dim=1).argsort()].view(len(head.strides), -1, 2).tolist()
    levels = (by_area[sorted(head.strides).index(stride)] for stride in head.strides)
    anchors = tuple(tuple((w, h) for w, h in level) for level in levels)
    return replace(head, anchors=anchors), f"{summary}; refitted, {matched_after:.1%} do"


def compute_matched_fraction(sizes: Tensor, anchors: Tensor, anchor_t: float) -> float:
    return float((compute_anchor_ratios(sizes, anchors).amin(dim=0) < anchor_t).float().mean())


def _fit_anchors(sizes: Tensor, anchor_count: int, anchor_t: float, generator: torch.Generator) -> Tensor:
    """Run k-means on log sizes, because matching is by ratio, then keep random mutations that raise the fitness."""
    sizes = sizes[torch.randperm(len(sizes), generator=generator)[:_MAX_LABEL_COUNT]]
    log_sizes = sizes.log()
    centers = log_sizes[
        log_sizes.sum(dim=1).argsort()[((torch.arange(anchor_count) + 0.5) * len(log_sizes) / anchor_count).long()]
    ]
    for _ in range(_CLUSTER_STEPS):
        nearest = torch.cdist(log_sizes, centers).argmin(dim=1)
        centers = centers.scatter_reduce(0, nearest[:, None].expand(-1, 2), log_sizes, "mean", include_self=False)

    def compute_fitness(anchors: Tensor) -> float:
        ratios = compute_anchor_ratios(sizes, anchors).amin(dim=0)
        return float(((ratios < anchor_t) * (1 + 1 / ratios)).mean())

    best_anchors = centers.exp().clamp(min=_MIN_SIZE_PIXELS)
    best_fitness = compute_fitness(best_anchors)
    for _ in range(_MUTATION_COUNT):
        deviation = 0.3 * torch.rand((), generator=generator) * (torch.rand(anchor_count, 1, generator=generator) < 0.3)
        candidate = (best_anchors * (deviation * torch.randn(anchor_count, 2, generator=generator)).exp()).clamp(
            min=_MIN_SIZE_PIXELS
        )
        if (candidate_fitness := compute_fitness(candidate)) > best_fitness:
            best_anchors, best_fitness = candidate, candidate_fitness
    return best_anchors
