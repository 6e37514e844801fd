"""The decode as ONNX nodes: from each level's logits to rows of boxes and scores in input pixels."""

import numpy as np
from onnx import TensorProto

from exporter.core.boxes import Size
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.graph.cell_indices import append_cell_indices
from exporter.graph.core import Array, Graph, Operand, to_float32, to_int64


def append_decode(graph: Graph, logits: list[str], head: Yolov5Head, size: Size | None, output: str) -> None:
    """Decode `logits` into the tensor `output`. With no `size`, the grids follow the input's shape at run time."""
    levels = []
    for level, (tensor, stride, anchors) in enumerate(zip(logits, head.strides, head.anchors, strict=True)):
        name = f"decode.{level}"
        slots = graph.add_node(
            "Reshape", tensor, to_int64(0, head.num_anchors, head.row_length, -1), name=f"{name}.slots"
        )
        raw = graph.add_node("Transpose", slots, perm=(0, 1, 3, 2), name=f"{name}.logits")  # batch, anchor, cell, row
        rows = graph.add_node("Sigmoid", raw, name=f"{name}.sigmoid")
        xy, wh, scores = (
            graph.add_node("Slice", rows, to_int64(start), to_int64(stop), to_int64(3), name=f"{name}.columns")
            for start, stop in ((0, 2), (2, OBJECTNESS), (OBJECTNESS, head.first_mask_column))
        )
        max_sizes = 4 * np.array(anchors, np.float32)[:, None]
        origins: Operand
        if size is None:
            origins = _append_grid_offsets(graph, tensor, stride, name)
        else:  # OpenCV before 4.7 cannot broadcast a constant
            offsets, max_sizes = np.broadcast_arrays(_make_grid_offsets(size, stride), max_sizes[None])
            origins, max_sizes = offsets.copy(), max_sizes.copy()
        xy = graph.add_node(
            "Add", graph.add_node("Mul", xy, to_float32(2 * stride), name=f"{name}.offset"), origins, name=f"{name}.xy"
        )
        wh = graph.add_node("Mul", graph.add_node("Mul", wh, wh, name=f"{name}.square"), max_sizes, name=f"{name}.wh")
        columns = [xy, wh, scores]
        if head.num_masks:
            bounds = to_int64(head.first_mask_column), to_int64(head.row_length)
            columns.append(graph.add_node("Slice", raw, *bounds, to_int64(3), name=f"{name}.coefficients"))
        rows = graph.add_node("Concat", *columns, axis=3, name=f"{name}.join")
        levels.append(graph.add_node("Reshape", rows, to_int64(0, -1, head.row_length), name=f"{name}.rows"))
    graph.add_node("Concat", *levels, axis=1, name=output)


def _make_grid_offsets(size: Size, stride: int) -> Array:
    """Return, for each cell, the x and y that a sigmoid of 0 decodes to: half a cell before its corner."""
    gj, gi = np.indices((size[0] // stride, size[1] // stride), np.float32).reshape(2, -1)
    return ((np.stack([gi, gj], axis=1) - 0.5) * stride).astype(np.float32)


def _append_grid_offsets(graph: Graph, logits: str, stride: int, name: str) -> Operand:
    def add_grid_node(op: str, *operands: Operand, **attributes: int) -> str:
        return graph.add_node(op, *operands, name=f"{name}.grid", **attributes)

    gi, gj = append_cell_indices(graph, logits, (-1, 1), f"{name}.grid")
    grid = add_grid_node("Cast", add_grid_node("Concat", gi, gj, axis=1), to=TensorProto.FLOAT)
    return add_grid_node("Mul", add_grid_node("Sub", grid, to_float32(0.5)), to_float32(stride))
