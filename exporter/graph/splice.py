"""Importing a graph that `torch.onnx` wrote, with tensors named as `lower_network` names them."""

import re

from onnx import NodeProto

from exporter.graph.core import Graph, NodeOrigin, Operand


def splice_graph(source: Graph, graph: Graph) -> list[str]:
    """Append `source`, reading the graph's input, and return its outputs. Each node gets constants of its own."""
    names: dict[str, Operand] = {"": "", source.inputs[0].name: graph.inputs[0].name, **source.constants}
    block_index = 0
    for node in source.prune_unused().nodes:
        if match := re.search(r"/model\.(\d+)(/.*)", node.name):
            block_index = int(match[1])
        name = f"model.{block_index}" + (match[2].replace("/", ".") if match else f".{node.op_type}")
        names[node.output[0]] = graph.add_node(
            node.op_type, *(names[input_name] for input_name in node.input), name=name
        )
        copy: NodeProto = graph.nodes[-1]
        graph.origins[copy.name] = NodeOrigin(block_index, copy.name)
        copy.attribute.extend(node.attribute)
        for index, output in enumerate(node.output[1:], 1):
            names[output] = f"{copy.name}:{index}"
            copy.output.append(f"{copy.name}:{index}")
    return [str(names[value.name]) for value in source.outputs]
