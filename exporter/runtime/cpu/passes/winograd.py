"""Wide 3x3 convolutions with a quarter of the multiplications, for CPUs: Winograd's F(4x4, 3x3).

Filtering is the transpose of multiplying polynomials, and a product of degree 5 follows from its values at 6 points.
So with `A` and `G` evaluating at those points and `B` interpolating, a 4x4 tile of output is
`A [(G w G') * (B d B')] A'` for the 6x6 tile of input `d`: 36 products per pair of channels instead of 144.
ONNX Runtime has no such kernel, so it is spelled out as gathers and matrix products.
"""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from exporter.core.boxes import Size
from exporter.graph.core import Array, Graph, is_plain_3x3, to_int64
from exporter.graph.geometry import Geometry

_POINTS = (0, 1, -1, 0.5, -2)
"""And infinity. These keep rounding close to that of a direct convolution."""
_OUTPUT_TILE, _INPUT_TILE = 4, 6
_CHANNELS = range(64, 321)
"""With fewer, the transforms cost what they save. With more, the fourfold weights cost too much memory."""
_FINEST_STRIDE = 8
"""Finer maps change size from image to image once the letterbox's padding is trimmed."""


def _make_evaluation_matrix(coefficients: int) -> Array:
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


_A, _G = _make_evaluation_matrix(_OUTPUT_TILE).T.astype(np.float32), _make_evaluation_matrix(3).astype(np.float32)
_B = np.linalg.inv(_make_evaluation_matrix(_INPUT_TILE)).T.astype(np.float32)


def apply_winograd(graph: Graph, geometry: Mapping[str, Geometry], size: Size) -> Graph:
    """Rewrite an FP32 graph that takes one image of this size."""
    result = graph.copy_graph([])
    for node in graph.nodes:
        grid = geometry.get(node.output[0], Geometry()).get_grid_size(size)
        if (
            grid
            and grid[0] * _FINEST_STRIDE <= size[0]
            and min(grid) >= 2 * _OUTPUT_TILE
            and is_winograd_profitable(node, graph)
        ):
            _append_winograd_conv(result, node, grid)
        else:
            result.nodes.append(node)
    return result.prune_unused()


def is_winograd_profitable(node: NodeProto, graph: Graph) -> bool:
    return is_plain_3x3(node, graph) and all(count in _CHANNELS for count in graph.constants[node.input[1]].shape[:2])


def _append_winograd_conv(graph: Graph, conv: NodeProto, grid: Size) -> None:
    def transform_tiles(matrix: Array, tiles: str) -> str:
        """Multiply the tiles by `matrix` along their two leading axes: rows, then columns."""
        tiles = graph.add_node("MatMul", matrix, graph.add_node("Reshape", tiles, to_int64(_INPUT_TILE, -1)))
        return graph.add_node(
            "MatMul", matrix, graph.add_node("Reshape", tiles, to_int64(len(matrix), _INPUT_TILE, -1))
        )

    image, kernel, *bias = conv.input
    outputs, inputs = graph.constants[kernel].shape[:2]
    weights = np.kron(_G, _G) @ graph.constants[kernel].transpose(2, 3, 1, 0).reshape(9, -1)
    into_tiles, out_of_tiles = _make_tile_indices(grid)
    pixels = graph.add_node("Reshape", graph.add_node("Transpose", image, perm=(0, 2, 3, 1)), to_int64(-1, inputs))
    pixels = graph.add_node("Concat", pixels, np.zeros((1, inputs), np.float32), axis=0)
    tiles = transform_tiles(_B, graph.add_node("Gather", pixels, into_tiles))
    tiles = graph.add_node("Reshape", tiles, to_int64(_INPUT_TILE * _INPUT_TILE, -1, inputs))
    tiles = transform_tiles(_A, graph.add_node("MatMul", tiles, weights.reshape(-1, inputs, outputs)))
    pixels = graph.add_node("Gather", graph.add_node("Reshape", tiles, to_int64(-1, outputs)), out_of_tiles)
    graph.add_node("Transpose", graph.add_node("Add", pixels, *bias) if bias else pixels, perm=(0, 3, 1, 2))
    graph.rename_last_output(conv.output[0])


def _make_tile_indices(grid: Size) -> tuple[Array, Array]:
    """Return each input tile's pixel indices, with one past the last for padding, and each pixel's output index."""
    height, width = grid
    tile_rows, tile_columns = -(-height // _OUTPUT_TILE), -(-width // _OUTPUT_TILE)
    padded = np.full((tile_rows * _OUTPUT_TILE + 2, tile_columns * _OUTPUT_TILE + 2), height * width, np.int64)
    padded[1 : height + 1, 1 : width + 1] = np.arange(height * width).reshape(grid)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (_INPUT_TILE, _INPUT_TILE))[
        ::_OUTPUT_TILE, ::_OUTPUT_TILE
    ]
    indices = np.arange(_OUTPUT_TILE * _OUTPUT_TILE * tile_rows * tile_columns, dtype=np.int64).reshape(
        _OUTPUT_TILE, _OUTPUT_TILE, tile_rows, tile_columns
    )
    pixel_indices = indices.transpose(2, 0, 3, 1).reshape(1, tile_rows * _OUTPUT_TILE, tile_columns * _OUTPUT_TILE)
    return windows.transpose(2, 3, 0, 1).ravel(), pixel_indices[:, :height, :width]
