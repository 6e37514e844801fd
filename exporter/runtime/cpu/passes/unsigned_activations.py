"""Signed INT8 activations as unsigned ones, for CPUs. The values that they stand for are the same.

A CPU multiplies unsigned activations by signed weights, and without VNNI adds each pair of products in 16 bits. A
runtime makes signed activations unsigned by adding 128, and then those sums saturate: yolov5n loses nearly every
detection. But an activation function goes only a little below zero, so a far smaller zero point is enough.
"""

from collections import defaultdict

import numpy as np
from onnx import NodeProto

from exporter.graph.core import Graph, Operand, declare_tensor, get_attributes
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE
from exporter.graph.session import Session

_MAX_ZERO_POINT = 48
_ACTIVATION_MINIMA = {"Sigmoid": -0.2785, "HardSigmoid": -0.375}
"""Of x times this function of x: SiLU and Hardswish."""
_KEEP_RANGE = {"Cast", "Identity", "MaxPool", "Resize", "Slice", DEQUANTIZE}


def make_unsigned(graph: Graph, min_input: float) -> Graph:
    """Convert activations to UINT8. A convolution whose input has no lower bound near 0 gets float weights."""
    lower_bounds, producers = _infer_lower_bounds(graph, min_input), graph.get_producers()
    zero_points: dict[float, int] = defaultdict(int)  # by scale, since joined tensors must agree
    scales: dict[str, float] = {}
    for node in graph.nodes:
        if node.op_type == QUANTIZE and (scale := _get_symmetric_scale(node, graph)):
            needed = np.ceil(-min(0, lower_bounds[node.input[0]]) / scale)
            if needed <= _MAX_ZERO_POINT:
                scales[node.output[0]], zero_points[scale] = scale, max(zero_points[scale], int(needed))
    result = graph.copy_graph([])
    for node in graph.nodes:
        source = producers.get(node.input[0]) if node.input else None
        if scale := scales.get(node.output[0]):
            clipped = result.add_node(
                "Clip", node.input[0], *(np.array(end * scale, np.float32) for end in (-128, 127))
            )
            result.add_node(QUANTIZE, clipped, node.input[1], np.array(zero_points[scale], np.uint8))
        elif node.op_type == DEQUANTIZE and (scale := scales.get(node.input[0])):
            result.add_node(DEQUANTIZE, *node.input[:2], np.array(zero_points[scale], np.uint8))
        elif node.op_type == "Conv" and source and source.op_type == DEQUANTIZE and source.input[0] not in scales:
            weights = _dequantize_weights(node.input[1], producers, graph)
            result.add_node("Conv", node.input[0], weights, *node.input[2:], **get_attributes(node))
        else:
            result.nodes.append(node)
            continue
        result.rename_last_output(node.output[0])
    return result.prune_unused()


def _infer_lower_bounds(graph: Graph, min_input: float) -> dict[str, float]:
    lower_bounds: dict[str, float] = defaultdict(lambda: -np.inf, {graph.inputs[0].name: min_input})
    producers = graph.get_producers()
    for node in graph.nodes:
        inputs, output = [lower_bounds[name] for name in node.input], node.output[0]
        multiplier = producers.get(node.input[1]) if node.op_type == "Mul" else None
        if (
            multiplier
            and multiplier.op_type in _ACTIVATION_MINIMA
            and multiplier.input[0] == node.input[0]
            and _has_standard_parameters(multiplier)
        ):
            lower_bounds[output] = _ACTIVATION_MINIMA[multiplier.op_type]
        elif node.op_type in ("Relu", "Add", "Concat"):
            lower_bounds[output] = {"Relu": 0, "Add": sum(inputs), "Concat": min(inputs)}[node.op_type]
        elif node.op_type == QUANTIZE:  # it may round down
            lower_bounds[output] = inputs[0] and inputs[0] - (_get_symmetric_scale(node, graph) or np.inf) / 2
        elif node.op_type in _KEEP_RANGE:
            lower_bounds[output] = inputs[0]
    return lower_bounds


def _has_standard_parameters(multiplier: NodeProto) -> bool:
    options = get_attributes(multiplier)
    return bool(options.get("alpha", 0.2) >= 1 / 6 - 1e-6 and options.get("beta", 0.5) == 0.5)


def _get_symmetric_scale(node: NodeProto, graph: Graph) -> float | None:
    """Return the scale of a per-tensor QuantizeLinear to INT8 with a zero point of 0, else None."""
    scale, zero = (graph.constants.get(name) for name in (*node.input[1:], "")[:2])
    if scale is None or zero is None or scale.size > 1 or zero.dtype != np.int8 or zero.any():
        return None
    return float(scale.item())


def _dequantize_weights(name: str, producers: dict[str, NodeProto], graph: Graph) -> Operand:
    """Return the value of `name` if it is a dequantized constant, else `name`."""
    dequantize = producers.get(name)
    if dequantize is None or dequantize.op_type != DEQUANTIZE:
        return name
    part = graph.copy_graph()
    part.inputs, part.outputs = [], [declare_tensor(name, None)]
    return Session(part.serialize_model(), threads=1)({})[0]
