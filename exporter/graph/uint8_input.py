"""Nodes in front of a network, which convert OpenCV's uint8 BGR images to its float input."""

import numpy as np
from onnx import TensorProto

from exporter.core.input_spec import InputSpec
from exporter.errors import InputError
from exporter.graph.core import Graph, declare_tensor, to_float32, to_int64
from exporter.graph.outputs import INPUT

_FLOAT_INPUT = "input.float"


def prepend_uint8_input(graph: Graph, spec: InputSpec) -> Graph:
    """Return `graph` with the input [batch, height, width, 3]."""
    batch, _, height, width = _get_declared_shape(graph)
    result, conversion = graph.copy_graph().rename_tensor(INPUT, _FLOAT_INPUT), _make_conversion(graph.opset, spec)
    result.inputs = [declare_tensor(INPUT, [batch, height, width, 3], np.uint8)]
    result.nodes[:0], result.constants = conversion.nodes, result.constants | conversion.constants
    result.used_names |= conversion.used_names
    return result


def remove_uint8_input(graph: Graph, spec: InputSpec) -> Graph:
    """The inverse of `prepend_uint8_input`. Raises `InputError` if those nodes were edited."""
    conversion, (batch, height, width, _) = _make_conversion(graph.opset, spec), _get_declared_shape(graph)
    node_count = len(conversion.nodes)
    if graph.nodes[:node_count] != conversion.nodes or not all(
        np.array_equal(graph.constants.get(name, ()), value) for name, value in conversion.constants.items()
    ):
        raise InputError("the nodes that convert its uint8 input are not those that its manifest describes")
    result = graph.copy_graph(graph.nodes[node_count:]).rename_tensor(_FLOAT_INPUT, INPUT)
    result.inputs = [declare_tensor(INPUT, [batch, 3, height, width])]
    return result


def _get_declared_shape(graph: Graph) -> list[int | str]:
    dims = graph.inputs[0].type.tensor_type.shape.dim
    if len(dims) != 4:
        raise InputError(f"its input has {len(dims)} axes, expected 4")
    return [dim.dim_param or dim.dim_value for dim in dims]


def _make_conversion(opset: int, spec: InputSpec) -> Graph:
    """The cast comes first, because TensorRT allows no other operator on uint8."""
    graph = Graph(opset)
    tensor = graph.add_node("Cast", INPUT, to=TensorProto.FLOAT, name="input.cast")
    tensor = graph.add_node("Transpose", tensor, perm=(0, 3, 1, 2), name="input.planes")
    tensor = graph.add_node("Gather", tensor, to_int64(2, 1, 0), axis=1, name="input.rgb")
    tensor = graph.add_node("Div", tensor, to_float32(spec.divide_by), name="input.scale")
    for op, values, identity in (("Sub", spec.mean, 0), ("Div", spec.deviation, 1)):
        if set(values) != {identity}:
            tensor = graph.add_node(op, tensor, to_float32(*values).reshape(1, 3, 1, 1), name="input.normalize")
    graph.rename_last_output(_FLOAT_INPUT)
    return graph
