"""Calibration of networks that are not YOLOv5: nothing may depend on a layer's name."""

from dataclasses import replace

import pytest
import torch
from torch import fx, nn

from calib.distillation import distill_model
from calib.placement import NetworkStructure
from calib.ranges import measure_range_costs
from calib.recipe import apply_recipe
from calib.search import generate_recipes


class Net(nn.Module):
    def __init__(self, outlier=1):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=2)
        self.c, self.d, self.e = nn.Conv2d(32, 8, 1, bias=False), nn.Conv2d(8, 16, 1), nn.Conv2d(16, 2, 1)
        self.pool, self.act = nn.MaxPool2d(3, 1, 1), nn.ReLU(inplace=True)
        self.c.weight.data[0] *= outlier
        self.d.weight.data[:, 0] /= outlier

    def forward(self, x):
        x = self.act(self.a(x))
        x = x + self.act(self.b(x))
        return [self.e(self.act(self.d(self.c(torch.cat([x, self.pool(x)], 1)))))]


IMAGES = list(torch.rand(24, 1, 3, 16, 24, generator=torch.Generator().manual_seed(0)))


def compute_uniform_importance(outputs):
    return [torch.ones_like(output) for output in outputs]


def make_structure(**settings):
    return NetworkStructure(fx.symbolic_trace(Net(**settings)), IMAGES[0])


def get_convolution_names(structure, sites):
    return [node.target for site in sites for node in structure.sites[site]]


@torch.no_grad()
def measure_error(recipe, structure):
    held_out_images = torch.cat(IMAGES[16:])
    return float(
        (apply_recipe(recipe, structure)(held_out_images)[0] - structure.model(held_out_images)[0]).square().mean()
    )


def test_sites_are_derived_from_graph_structure():
    structure = make_structure()
    assert get_convolution_names(structure, structure.sites) == ["a", "b", "c", "d"]
    assert structure.compute_mac_fraction(structure.sites) == pytest.approx(1 - 32 / (432 + 1152 + 256 + 128 + 32))
    assert {site.name: sorted(map(str, structure.find_consumers(site))) for site in structure.sites}["act"] == [
        "add",
        "b",
    ]


def test_concatenated_sites_share_scale():
    class Neck(Net):
        def forward(self, x):
            x = self.a(x)
            return [self.e(self.d(self.c(torch.cat([self.pool(x), self.b(x)], 1))))]

    structure = NetworkStructure(fx.symbolic_trace(Neck()), IMAGES[0])
    assert sorted(
        sorted(get_convolution_names(structure, group)) for group in structure.find_scale_groups(structure.sites)
    ) == [
        ["a"],
        ["b", "c"],
        ["d"],
    ]


def test_predicted_error_approximates_measured_error():
    structure = make_structure(outlier=100)
    predicted = sum(
        measure_range_costs(structure, IMAGES[:16], compute_uniform_importance)
        .choose_ranges(structure.sites)[1]
        .values()
    )
    recipe = replace(next(generate_recipes(structure, IMAGES[:16], compute_uniform_importance)), weights={})
    assert get_convolution_names(structure, recipe.get_int8_sites(structure)) == ["a", "b", "c", "d"]
    assert 0.4 < measure_error(recipe, structure) / predicted < 2.5


def test_consumer_of_outlier_channel_moves_to_float_first():
    structure = make_structure(outlier=100)
    attempts = list(generate_recipes(structure, IMAGES[:16], compute_uniform_importance))
    assert "d" not in get_convolution_names(structure, attempts[1].get_int8_sites(structure))
    assert attempts[0].sensitivity["c"] > 0.95
    assert measure_error(attempts[1], structure) < measure_error(attempts[0], structure) / 20
    int8_fractions = [structure.compute_mac_fraction(recipe.get_int8_sites(structure)) for recipe in attempts]
    assert int8_fractions == sorted(set(int8_fractions), reverse=True)
    assert int8_fractions[-1] >= 0.5


def test_fitting_is_deterministic_and_has_less_error_than_nearest_rounding():
    structure = make_structure()
    recipe, repeated_recipe = (
        next(generate_recipes(structure, IMAGES[:16], compute_uniform_importance)) for _ in range(2)
    )
    assert all(torch.equal(recipe.weights[name], repeated_recipe.weights[name]) for name in recipe.weights)
    layers = {name: structure.model.get_submodule(name) for name in recipe.weights}
    rounded = {name: layer.weight.data for name, layer in layers.items()}
    for name, scale in recipe.weight_scales.items():
        steps = recipe.weights[name] / scale.view(-1, 1, 1, 1)
        assert torch.allclose(steps, steps.round().clamp(-127, 127), atol=1e-3)
        rounded[name] = (rounded[name] / scale.view(-1, 1, 1, 1)).round() * scale.view(-1, 1, 1, 1)
    nearest_recipe = replace(recipe, weights=rounded, biases={name: layer.bias.data for name, layer in layers.items()})
    assert measure_error(recipe, structure) < measure_error(nearest_recipe, structure)


def test_distillation_reduces_error_and_keeps_integer_weights():
    structure = make_structure()
    recipe = next(generate_recipes(structure, IMAGES[:16], compute_uniform_importance))
    perturbed_recipe = replace(recipe, biases={name: bias + 0.003 for name, bias in recipe.biases.items()})
    with torch.no_grad():
        tuned = distill_model(
            perturbed_recipe, structure, IMAGES[:16], compute_uniform_importance, 100, lambda step, step_count: None
        )
    assert measure_error(tuned, structure) < measure_error(perturbed_recipe, structure) / 5
    for name, scale in tuned.weight_scales.items():
        steps = tuned.weights[name] / scale.view(-1, 1, 1, 1)
        assert torch.allclose(steps, steps.round().clamp(-127, 127), atol=1e-3)
