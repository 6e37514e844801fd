"""Removing a channel Split by splitting the convolution in front of it.

Each output channel has its own kernel, and an activation works on each value alone: split(act(conv(x))) is
act(conv_a(x)), act(conv_b(x)). A CPU saves two layout changes and a copy. In INT8, each convolution can fuse with the
quantizer of its own half, where a Split would keep the whole tensor in floating point.
"""

from collections import Counter
from itertools import accumulate, pairwise

from onnx import NodeProto

from exporter.graph.core import Graph, Operand, get_attributes
from exporter.graph.elementwise import find_elementwise_chain
from exporter.graph.geometry import get_channel_split
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE, get_constants_for_shapes


def split_convolutions(graph: Graph) -> Graph:
    producers, shapes, result = graph.get_producers(), get_constants_for_shapes(graph), graph.copy_graph([])
    read_counts = Counter([*(name for node in graph.nodes for name in node.input), *(v.name for v in graph.outputs)])
    for node in graph.nodes:
        chain = _find_chain(node, graph, producers, read_counts) if node.op_type == "Split" else None
        sizes = chain and get_channel_split(node, graph, len(shapes[chain[0].input[1]]))
        if not chain or not sizes:
            result.nodes.append(node)
            continue
        conv, *activation = chain
        for output, (start, stop) in zip(node.output, pairwise(accumulate(sizes, initial=0)), strict=True):
            parameters = [_slice_parameter(result, name, producers, slice(start, stop)) for name in conv.input[1:]]
            names = {
                conv.output[0]: result.add_node(
                    "Conv", conv.input[0], *parameters, name=conv.name, **get_attributes(conv)
                )
            }
            for step in activation:
                inputs = (names.get(name, name) for name in step.input)
                names[step.output[0]] = result.add_node(step.op_type, *inputs, name=step.name, **get_attributes(step))
            result.rename_last_output(output)
    return result.prune_unused()


def _find_chain(
    split: NodeProto, graph: Graph, producers: dict[str, NodeProto], read_counts: Counter[str]
) -> list[NodeProto] | None:
    """Return an ungrouped convolution and the elementwise nodes from it to `split`, if nothing else reads them."""
    chain = find_elementwise_chain(split.input[0], graph, producers)
    if not chain or chain[0].op_type != "Conv" or get_attributes(chain[0]).get("group", 1) != 1:
        return None
    if not all(_is_sliceable(graph, name, producers) for name in chain[0].input[1:]):
        return None
    inner_reads = Counter(name for node in (*chain, split) for name in node.input)
    return chain if all(inner_reads[node.output[0]] == read_counts[node.output[0]] for node in chain) else None


def _is_sliceable(graph: Graph, name: str, producers: dict[str, NodeProto]) -> bool:
    """Return whether `name` is a constant, directly or behind Q/DQ nodes with one scale or one per output channel."""
    if name in graph.constants:
        return True
    node = producers.get(name)
    if not node or node.op_type not in (QUANTIZE, DEQUANTIZE) or not graph.constants.keys() >= set(node.input[1:]):
        return False
    has_channel_scales = graph.constants[node.input[1]].size == 1 or get_attributes(node).get("axis") == 0
    return (
        has_channel_scales
        and "block_size" not in get_attributes(node)
        and _is_sliceable(graph, node.input[0], producers)
    )


def _slice_parameter(graph: Graph, name: str, producers: dict[str, NodeProto], channels: slice) -> Operand:
    """Return the output `channels` of a weight or a bias that `_is_sliceable` accepts."""
    if name in graph.constants:
        return graph.constants[name][channels]
    node = producers[name]
    values = _slice_parameter(graph, node.input[0], producers, channels)
    arrays = (graph.constants[input_name] for input_name in node.input[1:])
    operands = (array[channels] if array.size > 1 else array for array in arrays)
    return graph.add_node(node.op_type, values, *operands, name=node.name, **get_attributes(node))
