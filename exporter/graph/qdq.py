"""QuantizeLinear and DequantizeLinear pairs as TensorRT takes them: symmetric, with scales of their tensor's type."""

from collections.abc import Mapping

import numpy as np

from exporter.graph.core import Array, Graph, replace_inputs

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def insert_qdq(graph: Graph, scales: Mapping[str, Array]) -> Graph:
    """Insert Q/DQ nodes. `scales` names each Clip that marks a quantized activation, and each quantized convolution."""
    result = graph.copy_graph([])
    for node in graph.nodes:
        if node.name not in scales:
            result.nodes.append(node)
            continue
        source, constant, *rest = node.input
        scale = scales[node.name].astype(graph.constants[constant].dtype)
        parameters = scale, np.zeros(scale.shape, np.int8)
        if node.op_type == "Clip":
            quantized_values = result.add_node(QUANTIZE, source, *parameters, name=f"{node.name}.codes")
            result.add_node(DEQUANTIZE, quantized_values, *parameters, name=node.name)
            result.rename_last_output(node.output[0])
        else:
            quantized_weights = np.rint(graph.constants[constant] / scales[node.name][:, None, None, None]).astype(
                np.int8
            )
            weights = result.add_node(DEQUANTIZE, quantized_weights, *parameters, axis=0, name=f"{node.name}.weight")
            result.nodes.append(replace_inputs(node, [source, weights, *rest]))
    return result


def get_constants_for_shapes(graph: Graph) -> dict[str, Array]:
    """Return the constants and, for each dequantized one, an array of the same shape."""
    constants = dict(graph.constants)
    for node in graph.nodes:
        if node.op_type in (QUANTIZE, DEQUANTIZE) and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants
