"""A 3x3 convolution of a doubled map, with four ninths of the multiplications.

Along either axis, two of its three taps read the same cell of the small map. So pixel `2j - 1` is
`(w0 + w1) x[j-1] + w2 x[j]`, and pixel `2j` is `w0 x[j-1] + (w1 + w2) x[j]`: one 2x2 convolution of the small map
gives all four phases as channels, which are then interleaved.

The same holds after a transposed 2x2 convolution of stride 2, whose matrix for each pixel of a cell multiplies into
the taps. Its bias is missing beyond the border, so it becomes the weights of a further input channel of ones.
"""

import numpy as np
from onnx import NodeProto

from exporter.graph.core import (
    NEAREST,
    Array,
    Graph,
    declare_tensor,
    get_attributes,
    is_plain_3x3,
    is_pointwise,
    to_int64,
)
from exporter.graph.geometry import get_resize_scale

_TAPS = np.equal.outer(np.add.outer([0, 1], [0, 1, 2]), [[0, 1], [2, 3]]).astype(np.float32)
"""By phase, old tap, new tap and pixel of the cell: 1 if that old tap reads that pixel of that new tap's cell."""
_CHANNEL_BLOCK = 16
"""ONNX Runtime's fast kernels need a multiple of this many channels."""


def is_doubling(node: NodeProto, graph: Graph) -> bool:
    """Return whether `node` makes each cell into 2x2 pixels that depend on that cell alone."""
    if node.op_type == "ConvTranspose" and all(name in graph.constants for name in node.input[1:]):
        options = get_attributes(node)
        factors, padding = (
            [options.get("group", 1), *options.get("dilations", [])],
            [*options.get("pads", []), *options.get("output_padding", [])],
        )
        is_2x2 = graph.constants[node.input[1]].shape[2:] == (2, 2) and options.get("strides") == [2, 2]
        return is_2x2 and set(factors) == {1} and not any(padding)
    return (
        node.op_type == "Resize"
        and NEAREST.items() <= get_attributes(node).items()
        and get_resize_scale(node, graph) == 2
    )


def fold_upsampling(graph: Graph) -> Graph:
    """Fold the upsampling of an FP32 graph with one output, if only activations and 1x1 convolutions follow.

    Those run on the phases too, so the interleaving comes last, where there are the fewest channels.
    """
    position = next((index for index, node in enumerate(graph.nodes) if is_doubling(node, graph)), len(graph.nodes))
    if len(graph.nodes) < position + 2:
        return graph
    resize, conv, *rest = graph.nodes[position:]
    if not is_plain_3x3(conv, graph) or conv.input[0] != resize.output[0]:
        return graph
    result, phased = graph.copy_graph(graph.nodes[:position]), {conv.output[0]}

    def repeat_weights(node: NodeProto) -> list[Array]:
        return [np.concatenate([graph.constants[name]] * 4) for name in node.input[1:]]

    kernel = graph.constants[conv.input[1]]
    source, expansion = _get_expansion(resize, result, kernel.shape[1])
    weights = np.einsum("ayip,bxjq,omyx,cmpq->abocij", _TAPS, _TAPS, kernel, expansion, optimize=True)
    weights = weights.reshape(-1, *weights.shape[3:])
    result.add_node("Conv", source, weights, *repeat_weights(conv)[1:], kernel_shape=(2, 2), pads=(1, 1, 1, 1))
    result.rename_last_output(conv.output[0])
    for node in rest:
        if is_pointwise(node, graph) and node.input[0] in phased:
            result.add_node("Conv", node.input[0], *repeat_weights(node), kernel_shape=(1, 1), group=4)
            result.rename_last_output(node.output[0])
        elif node.op_type in ("Sigmoid", "Mul", "Relu", "LeakyRelu", "Cast", "Identity") and phased >= {*node.input}:
            result.nodes.append(node)
        else:
            return graph
        phased.add(node.output[0])
    pixels = result.add_node("DepthToSpace", graph.outputs[0].name, blocksize=2, mode="DCR")
    result.outputs = [
        declare_tensor(result.add_node("Slice", pixels, to_int64(1, 1), to_int64(-1, -1), to_int64(2, 3)), None)
    ]
    return result


def _get_expansion(doubling: NodeProto, graph: Graph, channel_count: int) -> tuple[str, Array]:
    """Return a small map, and the [its channels, `channel_count`, 2, 2] that turn a cell into its pixels."""
    source, *parameters = doubling.input
    if doubling.op_type == "Resize":
        return source, np.tile(np.eye(channel_count, dtype=np.float32)[..., None, None], (2, 2))
    expansion = graph.constants[parameters[0]]
    if len(parameters) == 1:
        return source, expansion
    zeros = np.zeros((_CHANNEL_BLOCK, len(expansion), 1, 1), np.float32)
    ones = graph.add_node("Conv", source, zeros, np.ones(_CHANNEL_BLOCK, np.float32), kernel_shape=(1, 1))
    bias_weights = np.zeros((_CHANNEL_BLOCK, *expansion.shape[1:]), np.float32)
    bias_weights[0] = graph.constants[parameters[1]][:, None, None]
    return graph.add_node("Concat", source, ones, axis=1), np.concatenate([expansion, bias_weights])
