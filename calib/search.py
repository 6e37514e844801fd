"""A sequence of quantized versions of a network, with an increasing fraction in float."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from calib.distillation import distill_model
from calib.placement import NetworkStructure
from calib.ranges import ImportanceFunction, measure_range_costs
from calib.recipe import Recipe
from calib.weight_fitting import fit_weights

INT8_FRACTIONS = (0.8, 0.7, 0.6, 0.5)
"""The minimum fraction of multiply-adds that each attempt keeps in INT8."""
_NEGLIGIBLE_ERROR = 0.05**2
"""The mean squared output error below which the first attempt moves no more layers to float."""


@torch.no_grad()
def generate_recipes(
    structure: NetworkStructure,
    images: Sequence[Tensor],
    importance: ImportanceFunction,
    qat_steps: int = 0,
    progress: Callable[[str, int, int], None] = lambda text, done, total: None,
) -> Iterator[Recipe]:
    """Yield recipes by descending INT8 fraction. The caller stops at the first that is accurate enough.

    `images` are single-image inputs on the network's device.
    """

    def iterate_with_progress() -> Iterator[Tensor]:
        for index, image in enumerate(images):
            progress("Measuring sensitivity", index, len(images))
            yield image

    costs = measure_range_costs(structure, iterate_with_progress(), importance)
    sites, previous_sites = list(structure.sites), None
    for min_fraction in INT8_FRACTIONS:
        sites = costs.choose_int8_sites(sites, min_fraction, _NEGLIGIBLE_ERROR if previous_sites is None else 0)
        int8_fraction = structure.compute_mac_fraction(sites)
        if sites != previous_sites and int8_fraction >= INT8_FRACTIONS[-1]:
            recipe = fit_weights(
                costs, sites, images, importance, partial(progress, f"Fitting, {int8_fraction:.0%} in INT8")
            )
            if qat_steps:
                recipe = distill_model(
                    recipe, structure, images, importance, qat_steps, partial(progress, "Fine-tuning")
                )
            yield recipe
        previous_sites = sites
