"""Finding the activation, casts and quantizers between two layers, whatever nodes they are written with."""

from onnx import NodeProto

from exporter.graph.core import Graph
from exporter.graph.geometry import PER_PIXEL


def is_elementwise(node: NodeProto, graph: Graph) -> bool:
    """Return whether `node` treats every element alike, so that it applies to any part or layout of its input."""
    constants = (graph.constants[name] for name in node.input if name in graph.constants)
    return node.op_type in PER_PIXEL and all(array.size == 1 and array.ndim <= 1 for array in constants)


def find_elementwise_chain(tensor: str, graph: Graph, producers: dict[str, NodeProto]) -> list[NodeProto] | None:
    """Return the one node that `tensor` is an elementwise function of, then that function's nodes in order.

    Return None if it is a function of several tensors, or of a graph input.
    """
    sources: dict[str, NodeProto | None] = {}
    steps: dict[str, NodeProto] = {}

    def visit_tensor(name: str) -> None:
        if not name or name in graph.constants or name in steps or len(sources) > 1:
            return
        node = producers.get(name)
        if node is None or not is_elementwise(node, graph):
            sources[name] = node
            return
        for input_name in node.input:
            visit_tensor(input_name)
        steps[name] = node

    visit_tensor(tensor)
    source, *others = sources.values() or [None]
    return None if source is None or others else [source, *steps.values()]
