"""Removing the Concat in front of a 1x1 convolution, for CPUs.

A 1x1 convolution is linear in its input channels: conv(join(a, b)) = conv_a(a) + conv_b(b), which saves the copy.
It also commutes with nearest upsampling: conv_a(up(a)) = up(conv_a(a)), which saves three quarters of that work.
"""

from onnx import NodeProto

from exporter.graph.core import NEAREST, Graph, get_attributes, is_pointwise
from exporter.graph.geometry import Geometry, trace_geometry


def split_concats(graph: Graph) -> Graph:
    geometry, producers = trace_geometry(graph), graph.get_producers()
    result = graph.copy_graph([])
    for node in graph.nodes:
        concat = producers.get(node.input[0]) if is_pointwise(node, graph) else None
        if (
            concat is None
            or concat.op_type != "Concat"
            or len(concat.input) < 2
            or not geometry[concat.output[0]].channels
        ):
            result.nodes.append(node)
            continue
        weights, bias = graph.constants[node.input[1]], list(node.input[2:])
        total, start = "", 0
        for part in concat.input:
            stop = start + (geometry[part].channels or 0)
            scale = _get_nearest_scale(producers.get(part), geometry, geometry[concat.output[0]])
            source = producers[part].input[0] if scale else part
            term = result.add_node(
                "Conv", source, weights[:, start:stop], *bias, kernel_shape=(1, 1), name=node.output[0]
            )
            if scale:
                term = result.add_resize(term, (scale, scale), **NEAREST)
            total = result.add_node("Add", term, total) if total else term
            start, bias = stop, []
        result.rename_last_output(node.output[0])
    return result.prune_unused()


def _get_nearest_scale(node: NodeProto | None, geometry: dict[str, Geometry], concatenated: Geometry) -> float | None:
    """Return the integer factor of a nearest-neighbor Resize, or None for any other node."""
    if node is None or node.op_type != "Resize" or not NEAREST.items() <= get_attributes(node).items():
        return None
    coarse = geometry.get(node.input[0], Geometry()).stride
    return (
        coarse / concatenated.stride if coarse and concatenated.stride and coarse % concatenated.stride == 0 else None
    )
