"""Running a chain of convolutions on a few cells of its output, with the values that the whole map would have.

A cell of a k x k convolution reads k x k cells of its input. Going back from the requested cells gives the cells that
each layer must compute, once each. A layer is then a gather of those neighborhoods and one matrix product.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from onnx import NodeProto

from exporter.core.boxes import Floats, Ints, Size
from exporter.graph.core import Graph, declare_tensor, get_attributes, to_int64
from exporter.graph.elementwise import find_elementwise_chain
from exporter.graph.qdq import get_constants_for_shapes
from exporter.graph.session import Session

_MAX_SPARSE_FRACTION = 0.5
"""If the first layer must compute more of the map than this, the dense convolutions are faster."""
_PIXELS_INPUT = "branch_pixels"


@dataclass(frozen=True, eq=False)
class SparseBranch:
    """Thread-safe."""

    dense_graph: Graph
    kernel_sizes: tuple[int, ...]
    channel_count: int
    """Of its output."""

    @property
    def features(self) -> str:
        """The tensor that it reads."""
        return str(self.dense_graph.inputs[0].name)

    def compute_cells(self, features: Floats, cells: Ints) -> Floats:
        """Return [cells, channels] for one image's `features`. `cells` are ascending flat indices into its grid."""
        if not len(cells):
            return np.empty((0, self.channel_count), np.float32)
        grid, cell_count = (features.shape[1], features.shape[2]), features[0].size
        feeds: dict[str, Ints | Floats] = {}
        needed_cells = cells
        for index, kernel_size in reversed(list(enumerate(self.kernel_sizes))):
            if len(needed_cells) > _MAX_SPARSE_FRACTION * cell_count:
                (values,) = self._dense_session({self.features: features[None]})
                return np.asarray(values.reshape(self.channel_count, -1).T[cells])
            if kernel_size > 1:
                neighbors = _make_neighbor_table(grid, kernel_size)[needed_cells]
                is_needed = np.zeros(cell_count + 1, bool)
                is_needed[neighbors] = True
                needed_cells = np.flatnonzero(is_needed[:-1])
                positions = np.full(cell_count + 1, len(needed_cells))
                positions[needed_cells] = np.arange(len(needed_cells))
                feeds[_get_neighbors_input(index)] = positions[neighbors]
        feeds[_PIXELS_INPUT] = features.reshape(len(features), -1).take(needed_cells, axis=1)
        return self._sparse_session(feeds)[0]

    @cached_property
    def _dense_session(self) -> Session:
        return Session(self.dense_graph.serialize_model(), threads=1)

    @cached_property
    def _sparse_session(self) -> Session:
        return Session(_make_sparse_graph(self.dense_graph).serialize_model(), threads=1)


def extract_branch(graph: Graph, output: str, shared_tensors: set[str]) -> SparseBranch | None:
    """Return the layers from the nearest of `shared_tensors` to `output`, or None unless they are a plain chain."""
    producers = {name: node for name, node in graph.get_producers().items() if name not in shared_tensors}
    # A shared tensor gets a placeholder for its producer, at which a chain stops.
    producers |= {name: NodeProto(output=[name]) for name in shared_tensors}
    shapes, convs, tensor = get_constants_for_shapes(graph), list[NodeProto](), output
    while chain := find_elementwise_chain(tensor, graph, producers):
        if (source := chain[0]).output[0] in shared_tensors:
            break
        if not _keeps_grid(source, shapes):
            return None
        convs.insert(0, source)
        tensor = source.input[0]
    if not chain or not convs:
        return None
    weights = [shapes[conv.input[1]] for conv in convs]
    branch = graph.copy_graph()
    branch.inputs = [declare_tensor(chain[0].output[0], [1, weights[0].shape[1], None, None])]
    branch.outputs = [declare_tensor(output, None)]
    branch = branch.prune_unused()
    if not all(np.isfinite(array).all() for array in branch.constants.values()):  # skipped cells would hide a NaN
        return None
    return SparseBranch(branch, tuple(array.shape[2] for array in weights), len(weights[-1]))


def _keeps_grid(node: NodeProto, shapes: dict[str, Floats]) -> bool:
    """Return whether `node` is an ungrouped convolution with a square kernel, whose output has its input's size."""
    if node.op_type != "Conv" or node.input[1] not in shapes:
        return False
    options, (height, width) = get_attributes(node), shapes[node.input[1]].shape[2:]
    factors = {options.get("group", 1), *options.get("strides", []), *options.get("dilations", [])}
    return height == width and height % 2 == 1 and factors == {1} and options.get("pads", [0] * 4) == [height // 2] * 4


def _make_sparse_graph(dense_graph: Graph) -> Graph:
    """Return the same nodes on tensors of [cells, channels]. The runtime folds the reshaping of the weights."""
    shapes, graph, conv_count = get_constants_for_shapes(dense_graph), dense_graph.copy_graph([]), 0
    graph.inputs = [declare_tensor(_PIXELS_INPUT, [None, None])]
    graph.add_node("Transpose", _PIXELS_INPUT)
    graph.rename_last_output(dense_graph.inputs[0].name)
    for node in dense_graph.nodes:
        if node.op_type != "Conv":
            graph.nodes.append(node)
            continue
        pixels, kernel, *bias = node.input
        output_count, input_count, *window = shapes[kernel].shape
        if max(window) > 1:
            neighbors = _get_neighbors_input(conv_count)
            graph.inputs.append(declare_tensor(neighbors, [None, math.prod(window)], np.int64))
            padded = graph.add_node("Concat", pixels, np.zeros((1, input_count), np.float32), axis=0)
            pixels = graph.add_node("Flatten", graph.add_node("Gather", padded, neighbors))
        matrix = graph.add_node("Transpose", kernel, perm=(2, 3, 1, 0))
        graph.add_node("Gemm", pixels, graph.add_node("Reshape", matrix, to_int64(-1, output_count)), *bias)
        graph.rename_last_output(node.output[0])
        conv_count += 1
    return graph


def _get_neighbors_input(conv_index: int) -> str:
    return f"branch_neighbors_{conv_index}"


@lru_cache(maxsize=16)
def _make_neighbor_table(grid: Size, kernel_size: int) -> Ints:
    """Return each cell's window as flat indices: [cells, kernel_size ** 2]. Padding has the index after the last."""
    cell_count = math.prod(grid)
    padded = np.pad(np.arange(cell_count).reshape(grid), kernel_size // 2, constant_values=cell_count)
    return np.lib.stride_tricks.sliding_window_view(padded, (kernel_size, kernel_size)).reshape(cell_count, -1)
