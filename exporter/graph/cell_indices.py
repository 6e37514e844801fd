"""The grid of a feature map whose size is known only at run time."""

from collections.abc import Sequence

import numpy as np

from exporter.graph.core import Graph, Operand, to_int64


def append_cell_indices(graph: Graph, feature_map: str, shape: Sequence[int], name: str) -> tuple[str, str]:
    """Return the column index and the row index of every cell in row order, as int64 tensors of `shape`."""

    def add_node(op: str, *operands: Operand) -> str:
        return graph.add_node(op, *operands, name=name)

    zero, one, two, three = (np.array(value, np.int64) for value in range(4))
    map_shape = add_node("Shape", feature_map)
    height, width = add_node("Gather", map_shape, two), add_node("Gather", map_shape, three)
    cells = add_node("Reshape", add_node("Range", zero, add_node("Mul", height, width), one), to_int64(*shape))
    rows = add_node("Div", cells, width)
    return add_node("Sub", cells, add_node("Mul", rows, width)), rows
