"""Topological sorting. ONNX Runtime accepts nodes in any order; `Graph` and its passes need producers first."""

from collections.abc import Iterator
from graphlib import TopologicalSorter

from onnx import GraphProto, NodeProto

from exporter.graph.core import copy_message


def sort_topologically(graph: GraphProto) -> None:
    """Reorder the nodes in place, unless they are in order. Raises `graphlib.CycleError` for a cycle."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    dependencies = {
        index: [producers[name] for name in _iterate_inputs(node) if name in producers]
        for index, node in enumerate(graph.node)
    }
    if all(producer < index for index, indices in dependencies.items() for producer in indices):
        return
    nodes = [copy_message(graph.node[index]) for index in TopologicalSorter(dependencies).static_order()]
    del graph.node[:]
    graph.node.extend(nodes)


def _iterate_inputs(node: NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and the tensors that its subgraphs read from outer scopes."""
    yield from node.input
    for attribute in node.attribute:
        for subgraph in (attribute.g, *attribute.graphs):
            local_names = {name for inner in subgraph.node for name in inner.output}
            local_names.update(value.name for value in subgraph.input)
            local_names.update(tensor.name for tensor in subgraph.initializer)
            yield from (name for inner in subgraph.node for name in _iterate_inputs(inner) if name not in local_names)
