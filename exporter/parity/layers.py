"""Locates the first layer of a checkpoint that a graph does not reproduce.

Tensors are matched by value, not by name, so the graph may come from any exporter.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

from exporter.core.boxes import Floats
from exporter.errors import ExporterError
from exporter.graph.core import Graph, declare_tensor
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.qdq import QUANTIZE
from exporter.graph.session import Session
from exporter.model.network import Network

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_MIN_DIVERGENCE_ERROR, _MIN_ERROR_GROWTH = 0.004, 4
"""A layer diverges if its relative error exceeds both the minimum and the growth factor times any earlier error."""
_MAX_RELATIVE_ERROR = 0.05
_INT8_TOLERANCE_FACTOR = 8
"""Multiplies `_MIN_DIVERGENCE_ERROR` and `_MAX_RELATIVE_ERROR` for a quantized graph."""


def find_first_divergence(graph: Graph, network: Network, tensor: Floats, slot: int) -> str:
    """Return a finding that names the first divergent layer for image `slot` of the batch `tensor`."""
    probe = simulate_fp16(graph)
    probe.outputs = [
        declare_tensor(node.output[0], None)
        for node in graph.nodes
        if node.op_type in (*_CONVOLUTIONS, "BatchNormalization")
    ]
    try:
        values = Session(probe.serialize_model())({graph.inputs[0].name: tensor})
    except ExporterError as session_error:
        return f"Its layers could not be read: {session_error}"
    graph_tensors = [
        (output.name, value[slot]) for output, value in zip(probe.outputs, values, strict=True) if len(value) > slot
    ]
    sources = {node.output[0]: node.input[0] for node in graph.nodes}
    graph_tensors += [  # a convolution may have been split into halves
        (name, np.concatenate([first, second]))
        for (name, first), (other_name, second) in pairwise(graph_tensors)
        if sources[name] == sources[other_name] and first.shape == second.shape
    ]
    max_prior_error, tolerance_factor = (
        0.0,
        _INT8_TOLERANCE_FACTOR if any(node.op_type == QUANTIZE for node in graph.nodes) else 1,
    )
    for layer, expected in _capture_convolution_outputs(network, tensor[slot]).items():
        errors = [
            (_compute_relative_error(value, expected), name)
            for name, value in graph_tensors
            if value.shape == expected.shape
        ]
        if not errors:
            return f"The graph has no tensor with the shape of {layer}'s output"
        error, name = min(errors)
        if error > tolerance_factor * _MAX_RELATIVE_ERROR or error > max(
            tolerance_factor * _MIN_DIVERGENCE_ERROR, _MIN_ERROR_GROWTH * max_prior_error
        ):
            prior_summary = (
                f"the layers before it are within {max_prior_error:.2%}"
                if max_prior_error
                else "no layer before it differs"
            )
            return f"The first layer that diverges is {layer}: {name} is off by {error:.1%}, and {prior_summary}"
        max_prior_error = max(max_prior_error, error)
    return f"Every convolution of the ONNX graph is within {max_prior_error:.2%} of PyTorch's"


def _capture_convolution_outputs(network: Network, image: Floats) -> dict[str, Floats]:
    """Return each convolution's output in execution order, with the BatchNorm and branches that exporters fold in."""
    network = network.fuse_batch_norm()
    names: dict[nn.Module, str] = {
        layer: name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)
    }
    outputs: dict[str, Floats] = {}

    def record_output(layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
        outputs[names[layer]] = output[0].cpu().numpy()

    hooks = [layer.register_forward_hook(record_output) for layer in names]
    try:
        with torch.inference_mode():
            network(torch.from_numpy(image[None]).to(next(network.parameters()).device))
    finally:
        for hook in hooks:
            hook.remove()
    return outputs


def _compute_relative_error(actual: Floats, expected: Floats) -> float:
    error = float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-12))
    return error if np.isfinite(error) else np.inf
