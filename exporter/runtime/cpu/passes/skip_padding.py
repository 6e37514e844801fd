"""Skipping most of the letterbox's gray padding in the first layers, for CPUs.

The first layers are the costliest and see only a few pixels around each cell. Every cell that sees nothing but gray
has the same value as its neighbor further out. So those layers run on a canvas whose padding is just wide enough to
hold one such cell, which is then repeated to restore the full map. The result is the same, to the last bit or two.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from exporter.core.boxes import Ints, Size
from exporter.core.letterbox import Letterbox
from exporter.graph.core import Graph, declare_tensor, replace_inputs, to_int64
from exporter.graph.geometry import Geometry

CELLS_INPUT = "canvas_cells"
"""The input that says, for each cell of the full map, which cell of the trimmed one it equals."""

_STRIDE = 8
"""Past the first map of this stride, cells see so far that little of the padding is left to trim."""


@dataclass(frozen=True)
class CanvasTrimmer:
    """Trims a canvas for a graph that `skip_padding` has rewritten."""

    receptive_field: tuple[int, int]

    def __call__(self, letterbox: Letterbox) -> tuple[Letterbox, Ints]:
        """Return `letterbox` on a smaller canvas, and the value of the graph's `CELLS_INPUT`."""
        axes = zip(letterbox.canvas, letterbox.offset, letterbox.resized, strict=True)
        (rows, top), (columns, left) = (self._trim_axis(*axis) for axis in axes)
        ny, nx = int(rows[-1]) + 1, int(columns[-1]) + 1
        return replace(letterbox, canvas=(ny * _STRIDE, nx * _STRIDE), offset=(top, left)), rows[:, None] * nx + columns

    def _trim_axis(self, length: int, offset: int, extent: int) -> tuple[Ints, int]:
        before, after = self.receptive_field
        cells = np.arange(length // _STRIDE)
        first, last = cells * _STRIDE - before, cells * _STRIDE + after
        leading, trailing = (first >= 0) & (last < offset), (first >= offset + extent) & (last < length)
        repeats_leading, repeats_trailing = leading[1:] & leading[:-1], trailing[1:] & trailing[:-1]
        source = np.concatenate([[0], np.cumsum(~(repeats_leading | repeats_trailing))])
        return source, offset - int(repeats_leading.sum()) * _STRIDE


def skip_padding(
    graph: Graph, geometry: Mapping[str, Geometry], size: Size, *, planar: bool
) -> tuple[Graph, CanvasTrimmer | None]:
    """Make the graph take one trimmed canvas. A graph whose first layers are not recognized is returned unchanged.

    `planar` repeats cells channel by channel, for a runtime that is slow to transpose a map of unknown size.
    """
    coarse = [name for name, tensor_geometry in geometry.items() if tensor_geometry.stride == _STRIDE]
    receptive_field = geometry[coarse[0]].receptive_field if coarse else None
    last_read = {name: index for index, node in enumerate(graph.nodes) for name in node.input}
    last_read |= {value.name: len(graph.nodes) for value in graph.outputs}
    live_tensors, cut = {graph.inputs[0].name}, None
    for index, node in enumerate(graph.nodes):
        live_tensors = {name for name in (*live_tensors, *node.output) if last_read.get(name, 0) > index}
        output = node.output[0]
        if (
            receptive_field
            and live_tensors == {output}
            and output in coarse
            and geometry[output].receptive_field == receptive_field
        ):
            cut = index + 1, output
    if cut is None or receptive_field is None or not geometry[cut[1]].channels:
        return graph, None

    index_after_cut, trimmed = cut
    result = graph.copy_graph(graph.nodes[:index_after_cut])
    result.inputs[0] = declare_tensor(graph.inputs[0].name, [1, 3, None, None])
    result.inputs.append(declare_tensor(CELLS_INPUT, [side // _STRIDE for side in size], np.int64))
    channels = geometry[trimmed].channels or 0
    if planar:
        full = result.add_node(
            "Gather", result.add_node("Reshape", trimmed, to_int64(1, channels, -1)), CELLS_INPUT, axis=2
        )
    else:
        pixels = result.add_node(
            "Reshape", result.add_node("Transpose", trimmed, perm=(0, 2, 3, 1)), to_int64(1, -1, channels)
        )
        full = result.add_node("Transpose", result.add_node("Gather", pixels, CELLS_INPUT, axis=1), perm=(0, 3, 1, 2))
    for node in graph.nodes[index_after_cut:]:
        result.nodes.append(replace_inputs(node, [full if name == trimmed else name for name in node.input]))
    return result, CanvasTrimmer(receptive_field)
