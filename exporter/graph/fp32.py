"""An FP16 graph computed in FP32. The weights keep their FP16 values.

A CPU does this arithmetic in FP32 in any case; saying so up front lets the runtime use its fast kernels.
"""

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, numpy_helper

from exporter.graph.core import Graph, copy_message, get_attributes, get_dtype
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE


def convert_to_fp32(graph: Graph) -> Graph:
    result = graph.copy_graph(map(_convert_node_to_fp32, graph.nodes))
    result.inputs = [_convert_value_info_to_fp32(value) for value in graph.inputs]
    result.outputs = [_convert_value_info_to_fp32(value) for value in graph.outputs]
    for name, array in graph.constants.items():
        if array.dtype == np.float16:
            result.constants[name] = array.astype(np.float32)
    return result


def simulate_fp16(graph: Graph) -> Graph:
    """Like `convert_to_fp32`, but round every FP16 tensor to FP16, with overflow, as a GPU without fusion does."""
    fp16_tensors = {value.name for value in graph.inputs if get_dtype(value) == np.float16}
    converted = convert_to_fp32(graph)
    result = converted.copy_graph([])
    for node, converted_node in zip(graph.nodes, converted.nodes, strict=True):
        result.nodes.append(copy_message(converted_node))
        if node.op_type in (QUANTIZE, DEQUANTIZE):  # INT8 kernels read the integers
            fp16_tensors.update(() if fp16_tensors.isdisjoint(node.input) else node.output)
        elif _is_cast_to_fp16(node) or (
            node.op_type not in ("Cast", "Shape") and not fp16_tensors.isdisjoint(node.input)
        ):
            exact = result.nodes[-1]
            for index, output in enumerate(node.output if node.op_type == "Split" else node.output[:1]):
                fp16_tensors.add(output)
                exact.output[index] = f"{output}.exact"
                result.add_node(
                    "Cast", result.add_node("Cast", f"{output}.exact", to=TensorProto.FLOAT16), to=TensorProto.FLOAT
                )
                result.rename_last_output(output)
    return result


def _is_cast_to_fp16(node: NodeProto) -> bool:
    return node.op_type == "Cast" and bool(get_attributes(node)["to"] == TensorProto.FLOAT16)


def _convert_node_to_fp32(node: NodeProto) -> NodeProto:
    converted: NodeProto = copy_message(node)
    for attribute in converted.attribute:
        if attribute.name == "to" and _is_cast_to_fp16(node):
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == TensorProto.FLOAT16:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
    return converted


def _convert_value_info_to_fp32(value: ValueInfoProto) -> ValueInfoProto:
    converted: ValueInfoProto = copy_message(value)
    if get_dtype(value) == np.float16:
        converted.type.tensor_type.elem_type = TensorProto.FLOAT
    return converted
