"""Quantizing before the operations that only move values, for OpenVINO. The values are the same.

Rounding is monotonic and works on each value alone, so it commutes with joining, repeating and taking maxima. Done
first, it fuses into the convolution before it, and the join moves bytes instead of floats.
"""

from functools import cache

from onnx import NodeProto

from exporter.graph.core import Graph, get_attributes, replace_inputs
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE


def hoist_quantization(graph: Graph) -> Graph:
    """Move each Clip, QuantizeLinear and DequantizeLinear that `make_unsigned` wrote into an FP32 graph."""
    producers, result = graph.get_producers(), graph.copy_graph([])
    qdq_nodes: dict[tuple[float, int], list[NodeProto]] = {}

    @cache
    def quantize_at_source(name: str, parameters: tuple[float, int]) -> str:
        source = producers.get(name)
        if source is None or not _is_data_movement(source):
            for step in qdq_nodes[parameters]:
                name = result.add_node(step.op_type, name, *step.input[1:])
            return name
        moved = len(source.input) if source.op_type == "Concat" else 1
        inputs = [quantize_at_source(input_name, parameters) for input_name in source.input[:moved]]
        return result.add_node(source.op_type, *inputs, *source.input[moved:], **get_attributes(source))

    replaced: dict[str, str] = {}
    for node in graph.nodes:
        quantize = producers.get(node.input[0]) if node.op_type == DEQUANTIZE else None
        clip = producers.get(quantize.input[0]) if quantize and quantize.op_type == QUANTIZE else None
        if quantize and clip and clip.op_type == "Clip":
            parameters = graph.constants[quantize.input[1]].item(), graph.constants[quantize.input[2]].item()
            qdq_nodes.setdefault(parameters, [clip, quantize, node])
            replaced[node.output[0]] = quantize_at_source(clip.input[0], parameters)
        result.nodes.append(replace_inputs(node, [replaced.get(name, name) for name in node.input]))
    return result.prune_unused()


def _is_data_movement(node: NodeProto) -> bool:
    nearest = node.op_type == "Resize" and get_attributes(node).get("mode", b"nearest") == b"nearest"
    return nearest or node.op_type in ("Concat", "MaxPool")
