"""A calibration's result as plain data, and the simulated INT8 network built from it."""

import copy
from dataclasses import dataclass

from torch import Tensor, fx

from calib.fake_quantization import FakeQuantize
from calib.placement import NetworkStructure


@dataclass(frozen=True)
class Recipe:
    """Keyed by the names of the traced network's nodes."""

    scales: dict[str, Tensor]
    """The activation scale of each INT8 site."""
    weights: dict[str, Tensor]
    biases: dict[str, Tensor]
    weight_scales: dict[str, Tensor]
    """Per output channel of each INT8 convolution. Its weights are integer multiples of these."""
    sensitivity: dict[str, float]
    """Each site's fraction of the output error if all were INT8."""

    def get_int8_sites(self, structure: NetworkStructure) -> list[fx.Node]:
        return [site for site in structure.sites if site.name in self.scales]


def apply_recipe(recipe: Recipe, structure: NetworkStructure) -> fx.GraphModule:
    """Return a copy of the network with `FakeQuantize` layers and a `weight_scale` on each INT8 convolution."""
    model = copy.deepcopy(structure.model)
    device, nodes = next(model.parameters()).device, {node.name: node for node in model.graph.nodes}
    for name, weight in recipe.weights.items():
        layer = model.get_submodule(nodes[name].target)
        layer.get_parameter("weight").copy_(weight)
        layer.get_parameter("bias").copy_(recipe.biases[name])
        if name in recipe.weight_scales:
            layer.register_buffer("weight_scale", recipe.weight_scales[name].to(device))
    for site in recipe.get_int8_sites(structure):
        source, target = nodes[site.name], f"{site.name}_int8"
        model.add_submodule(target, FakeQuantize(recipe.scales[site.name].to(device)))
        with model.graph.inserting_after(source):
            quantized = model.graph.call_module(target, (source,))
        for consumer in structure.find_consumers(site):
            nodes[consumer.name].replace_input_with(source, quantized)
    model.recompile()
    return model


def get_scales(model: fx.GraphModule) -> dict[str, Tensor]:
    """Return the scale of each quantizer and INT8 convolution by layer name. `model` comes from `apply_recipe`."""
    buffers = ((*name.rpartition("."), buffer) for name, buffer in model.named_buffers(remove_duplicate=False))
    return {layer: buffer for layer, _, buffer_name, buffer in buffers if buffer_name in ("scale", "weight_scale")}
