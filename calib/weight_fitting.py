"""Fitting the convolutions in order, each to compensate for the quantization error of those before it.

The float network and the quantized one run in lockstep: one node at a time, on all images.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from calib.fake_quantization import fake_quantize
from calib.ranges import ImportanceFunction, RangeCosts
from calib.recipe import Recipe
from calib.rounding import Moments, refit_weights, round_weights

_MAX_ACTIVATION_BYTES = 2e9
"""For both networks together."""
_MAX_PATCH_COUNT, _MAX_PATCH_VALUE_COUNT = 20_000, 6e7
_PRIOR_ELEMENT_COUNT = 20
"""With this many elements of maximum importance, an output's bias is corrected by half of its measured error."""

Activations = dict[fx.Node, list[Any]]
"""The value of each live tensor, per image."""


def fit_weights(
    costs: RangeCosts,
    sites: Collection[fx.Node],
    images: Sequence[Tensor],
    importance: ImportanceFunction,
    on_layer: Callable[[int, int], None],
) -> Recipe:
    structure, scales = costs.structure, costs.choose_ranges(sites)[0]
    consumers = {site: structure.find_consumers(site) for site in sites}
    int8_nodes = {node for site in sites for node in structure.sites[site]}
    images = images[: max(1, int(_MAX_ACTIVATION_BYTES / (2 * 4 * structure.count_peak_activations())))]
    model, generator = copy.deepcopy(structure.model), torch.Generator().manual_seed(0)
    layers: dict[fx.Node, Any] = {node: model.get_submodule(str(node.target)) for node in structure.convolutions}
    input_node, *inner_nodes, output_node = structure.nodes
    float_values: Activations = {input_node: list(images)}
    quantized_values: Activations = {input_node: list(images)}
    weight_scales = {}
    for node in inner_nodes:

        def read_input(source: fx.Node, index: int, node: fx.Node = node) -> Any:
            value = quantized_values[source][index]
            return fake_quantize(value, scales[source]) if node in consumers.get(source, ()) else value

        dead_inputs = [source for source in node.all_input_nodes if structure.last_consumer[source] is node]
        float_values[node] = _run_node(
            structure.model,
            node,
            lambda source, index: float_values[source][index],
            float_values,
            dead_inputs,
            len(images),
        )
        if node in layers:
            on_layer(structure.convolutions.index(node), len(layers))
            source = node.all_input_nodes[0]
            moments = _compute_moments(
                layers[node],
                quantized_values[source],
                scales[source] if node in int8_nodes else None,
                float_values[node],
                generator,
            )
            if (scale := _fit_layer(layers[node], moments, node in int8_nodes)) is not None:
                weight_scales[node.name] = scale
        quantized_values[node] = _run_node(model, node, read_input, quantized_values, dead_inputs, len(images))

    outputs: Any = output_node.args[0]
    errors = _compute_output_errors(
        [float_values[node] for node in outputs], [quantized_values[node] for node in outputs], importance
    )
    for node, error in zip(outputs, errors, strict=True):
        if node in layers:
            layers[node].bias += error
    all_int8_errors = costs.choose_ranges(structure.sites)[1]
    return Recipe(
        {node.name: scale for node, scale in scales.items()},
        {node.name: layer.weight.data.cpu() for node, layer in layers.items()},
        {node.name: layer.bias.data.cpu() for node, layer in layers.items()},
        weight_scales,
        {site.name: error / max(sum(all_int8_errors.values()), 1e-30) for site, error in all_int8_errors.items()},
    )


def _run_node(
    model: fx.GraphModule,
    node: fx.Node,
    read_input: Callable[[fx.Node, int], Any],
    activations: Activations,
    dead_inputs: list[fx.Node],
    image_count: int,
) -> list[Any]:
    """Return the value of `node` for every image, and free `dead_inputs`, which no later node reads."""
    run_operation, values = getattr(fx.Interpreter(model), node.op), []
    for index in range(image_count):
        args = fx.node.map_arg((node.args, node.kwargs), lambda source, index=index: read_input(source, index))  # type: ignore[misc]
        values.append(run_operation(node.target, *args))
        for source in dead_inputs:
            activations[source][index] = None
    return values


def _compute_moments(
    layer: Any, inputs: list[Tensor], scale: Tensor | None, expected: list[Tensor], generator: torch.Generator
) -> Moments:
    """Compute the moments of a random sample of the convolution's input patches."""
    patch_count = (
        int(min(_MAX_PATCH_COUNT, _MAX_PATCH_VALUE_COUNT / (layer.weight[0].numel() * layer.groups))) // len(inputs) + 1
    )
    top, left = map(int, layer.padding)
    patches, targets = [], []
    for image, output in zip(inputs, expected, strict=True):
        windows = functional.pad(image[0].permute(1, 2, 0), (0, 0, left, left, top, top))
        for axis, (size, dilation, stride) in enumerate(
            zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)
        ):
            windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        cells = torch.randperm(output[0, 0].numel(), generator=generator)[:patch_count]
        rows, columns = cells // output.shape[3], cells % output.shape[3]
        patches.append(windows[rows, columns].flatten(1))
        targets.append(output[0, :, rows, columns].T - layer.bias)
    x, y = (
        torch.unflatten(torch.cat(tensors), 1, (layer.groups, -1)).transpose(0, 1) for tensors in (patches, targets)
    )
    x = x if scale is None else fake_quantize(x, scale)
    return Moments.from_patches(x, y - x @ _get_grouped_weights(layer).mT)


def _fit_layer(layer: Any, moments: Moments, is_int8: bool) -> Tensor | None:
    """Update `layer` in place. Return its weight scales if `is_int8`."""
    trained_weights = _get_grouped_weights(layer)
    weights, scales = refit_weights(trained_weights, moments), None
    if is_int8:
        quantized_weights, scales = round_weights(weights, moments)
        weights = quantized_weights * scales[:, :, None]
    layer.bias += moments.compute_bias_correction(weights - trained_weights).flatten()
    layer.weight.copy_(weights.reshape(layer.weight.shape))
    return None if scales is None else scales.flatten().cpu()


def _get_grouped_weights(layer: nn.Conv2d) -> Tensor:
    return layer.weight.reshape(layer.groups, layer.out_channels // layer.groups, -1)


def _compute_output_errors(
    float_values: list[list[Tensor]], quantized_values: list[list[Tensor]], importance: ImportanceFunction
) -> list[Tensor]:
    """Return each output channel's mean error, weighted by its importance in both networks.

    Least squares centers the error over all pixels, which leaves the scores of the rare confident ones too low.
    """
    sums: list[Any] = [0] * len(float_values)
    max_weight = 1e-30
    for expected, actual in zip(zip(*float_values, strict=True), zip(*quantized_values, strict=True), strict=True):
        for index, (target, output, expected_weight, actual_weight) in enumerate(
            zip(expected, actual, importance(expected), importance(actual), strict=True)
        ):
            weight = expected_weight * actual_weight
            sums[index] += (
                torch.stack([(weight * (target - output))[0], weight[0]]).reshape(2, target.shape[1], -1).sum(dim=2)
            )
            max_weight = max(max_weight, float(weight.max()))
    return [error / (weight + _PRIOR_ELEMENT_COUNT * max_weight) for error, weight in sums]
