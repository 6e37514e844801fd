"""The output error of each candidate clipping range, and the choice of ranges and float layers from it.

A small error `e` in a tensor changes a weighted sum of the outputs by `g . e`, where `g` is that sum's gradient. With
random signs in the weights, the expected square of that is the weighted squared error of the outputs. Rounding errors
are independent, and add `step^2 / 12` times `|g|^2`; clipping errors are not, and are summed before squaring.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from calib.fake_quantization import INT8_MAX, to_scale
from calib.placement import NetworkStructure

ImportanceFunction = Callable[[Sequence[Tensor]], list[Tensor]]
"""Maps a network's outputs to the weight of a small error in each element."""

_CLIP_THRESHOLDS = 2 ** (torch.arange(-56, 128, dtype=torch.float64) / 8)
_MAX_CLIP_RATIO = 4
"""The largest allowed ratio of a site's peak magnitude to its clip threshold."""


@dataclass(frozen=True)
class RangeCosts:
    structure: NetworkStructure
    error_curves: dict[fx.Node, Tensor]
    """The importance-weighted mean squared error of the outputs, per site and clip threshold."""

    def choose_ranges(self, sites: Collection[fx.Node]) -> tuple[dict[fx.Node, Tensor], dict[fx.Node, float]]:
        """Return each site's best scale and the error at that scale, given that `sites` are INT8."""
        scales: dict[fx.Node, Tensor] = {}
        errors: dict[fx.Node, float] = {}
        for members in self.structure.find_scale_groups(sites):
            best_index = torch.stack([self.error_curves[site] for site in members]).sum(dim=0).argmin()
            scales |= dict.fromkeys(members, to_scale(_CLIP_THRESHOLDS[best_index] / INT8_MAX))
            errors |= {site: float(self.error_curves[site][best_index]) for site in members}
        return scales, errors

    def choose_int8_sites(
        self, sites: Collection[fx.Node], min_int8_fraction: float, target_error: float = 0
    ) -> list[fx.Node]:
        """Move sites to float, by descending error per multiply-add, and return those that stay INT8.

        Stop when the error is at most `target_error`, or the INT8 fraction would fall below `min_int8_fraction`.
        """
        int8_sites, compute_mac_fraction = list(sites), self.structure.compute_mac_fraction
        while sum((errors := self.choose_ranges(int8_sites)[1]).values()) > target_error:
            removable_sites = [
                site
                for site in int8_sites
                if compute_mac_fraction(int8_sites) - compute_mac_fraction([site]) >= min_int8_fraction
            ]
            if not removable_sites:
                break
            int8_sites.remove(max(removable_sites, key=lambda site: errors[site] / compute_mac_fraction([site])))
        return int8_sites


def measure_range_costs(
    structure: NetworkStructure, images: Iterable[Tensor], importance: ImportanceFunction
) -> RangeCosts:
    generator, total_weight = torch.Generator().manual_seed(0), 0.0
    error_curves = {site: torch.zeros_like(_CLIP_THRESHOLDS) for site in structure.sites}
    peaks = dict.fromkeys(structure.sites, 0.0)
    for image in images:
        interpreter = _SiteInterpreter(structure)
        with torch.enable_grad():
            outputs = interpreter.run(image.clone().requires_grad_())
        weights = importance([output.detach() for output in outputs])
        total_weight += sum(float(tensor.square().sum()) for tensor in weights)
        signed_weights = [
            tensor * torch.randn(tensor.shape[1:], generator=generator).sign().to(tensor.device) for tensor in weights
        ]
        gradients = torch.autograd.grad(outputs, list(interpreter.site_views.values()), signed_weights)
        for (site, values), gradient in zip(interpreter.site_views.items(), gradients, strict=True):
            curve, peak = _compute_clip_costs(
                *(tensor.permute(0, 2, 3, 1).flatten() for tensor in (values.detach(), gradient))
            )
            error_curves[site] += curve
            peaks[site] = max(peaks[site], peak)
    for site, curve in error_curves.items():
        curve /= max(total_weight, 1e-30)
        curve[:-1][_CLIP_THRESHOLDS[:-1] < peaks[site] / _MAX_CLIP_RATIO] = torch.inf
    return RangeCosts(structure, error_curves)


def _compute_clip_costs(values: Tensor, gradient: Tensor) -> tuple[Tensor, float]:
    """Return the error at each clip threshold for one image, and the largest magnitude in `values`."""
    magnitudes = values.abs()
    peak = float(magnitudes.max())
    clippable_indices = (magnitudes > peak / _MAX_CLIP_RATIO).nonzero()[:, 0]
    magnitudes = magnitudes[clippable_indices].cpu().double()
    slopes = (gradient[clippable_indices] * values[clippable_indices].sign()).cpu().double()
    bins = torch.bucketize(magnitudes, _CLIP_THRESHOLDS)
    moment, total = (
        torch.bincount(bins, terms, len(_CLIP_THRESHOLDS) + 1).flip(0).cumsum(0).flip(0)[1:]
        for terms in (slopes * magnitudes, slopes)
    )
    clipping_error = (moment - _CLIP_THRESHOLDS * total) ** 2
    rounding_error = float(gradient @ gradient) * (_CLIP_THRESHOLDS / INT8_MAX) ** 2 / 12
    return clipping_error + rounding_error, peak


class _SiteInterpreter(fx.Interpreter):
    """Passes a view of each site to its consumers, so that the view's gradient excludes the tensor's other uses."""

    def __init__(self, structure: NetworkStructure) -> None:
        super().__init__(structure.model)
        self._structure = structure
        self.site_views: dict[fx.Node, Tensor] = {}

    def map_nodes_to_values(self, args: fx.node.Argument, n: fx.Node) -> Any:
        def get_value(source: fx.Node) -> Any:
            if source not in self._structure.sites or n not in self._structure.find_consumers(source):
                return self.env[source]
            return self.site_views.setdefault(source, self.env[source].view_as(self.env[source]))

        return fx.node.map_arg(args, get_value)
