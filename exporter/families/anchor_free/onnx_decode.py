"""The decode as ONNX nodes: from the logits to columns of boxes in input pixels, class scores and extra values."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from exporter.core.boxes import Size
from exporter.families.anchor_free.head import ANGLE_SHIFT, SIDE_COUNT, AnchorFreeHead
from exporter.graph.cell_indices import append_cell_indices
from exporter.graph.core import Graph, Operand, to_float32, to_int64


def append_decode(graph: Graph, logits: list[str], head: AnchorFreeHead, size: Size | None, output: str) -> None:
    """Decode `logits` into the tensor `output`. With no `size`, the grids follow the input's shape at run time."""
    if not head.strides:
        graph.add_node("Softmax", logits[0], axis=1, name=output)
        return
    level_count = len(head.strides)
    distances, class_logits, *extras = (
        _concatenate_levels(graph, logits[start : start + level_count], f"decode.{name}")
        for start, name in zip(range(0, len(logits), level_count), ("box", "class", "extra"), strict=False)
    )
    if head.bin_count > 1:
        distances = _append_bin_mean(graph, distances, head.bin_count)
    before, after = graph.add_split(distances, (2, 2), axis=1, name="decode.distances")
    centers, strides = _append_grid(graph, logits[:level_count], head) if size is None else _make_grid(head, size)
    offset = graph.add_node("Sub", after, before, name="decode.asymmetry")
    offset = graph.add_node("Mul", offset, to_float32(0.5), name="decode.offset")
    if head.task_name == "pose":
        extras = [_append_keypoints(graph, extras[0], centers, strides, head)]
    elif head.task_name == "obb":
        extras = extras if head.has_direct_extras else [_append_angle(graph, extras[0])]
        offset = _append_rotation(graph, offset, extras[0])
    xy = graph.add_node("Add", offset, centers, name="decode.xy")
    wh = graph.add_node("Add", before, after, name="decode.wh")
    boxes = graph.add_node("Concat", xy, wh, axis=1, name="decode.cells")
    boxes = graph.add_node("Mul", boxes, _expand_constant(strides, SIDE_COUNT), name="decode.boxes")
    scores = graph.add_node("Sigmoid", class_logits, name="decode.scores")
    graph.add_node("Concat", boxes, scores, *extras, axis=1, name=output)


def _append_keypoints(graph: Graph, values: str, centers: Operand, strides: Operand, head: AnchorFreeHead) -> str:
    name, dimension, (gain, shift) = "decode.keypoints", head.keypoint_dimension, head.keypoint_transform
    points = graph.add_node("Reshape", values, to_int64(0, head.extra_count // dimension, dimension, -1), name=name)
    scores = []
    if dimension == 3:
        points, logits = graph.add_split(points, (2, 1), axis=2, name=f"{name}.split")
        scores = [graph.add_node("Sigmoid", logits, name=f"{name}.scores")]
    if isinstance(centers, str):
        centers = graph.add_node("Add", centers, to_float32(shift), name=f"{name}.origins")
    else:
        centers = centers + np.float32(shift)
    origins, strides = (_expand_constant(operand, head.extra_count // dimension, 2) for operand in (centers, strides))
    points = graph.add_node("Mul", points, to_float32(gain), name=f"{name}.offsets")
    points = graph.add_node("Add", points, origins, name=f"{name}.cells")
    points = graph.add_node("Mul", points, strides, name=f"{name}.pixels")
    keypoints = graph.add_node("Concat", points, *scores, axis=2, name=f"{name}.concat")
    return graph.add_node("Reshape", keypoints, to_int64(0, head.extra_count, -1), name=f"{name}.columns")


def _append_angle(graph: Graph, logits: str) -> str:
    turns = graph.add_node("Sigmoid", logits, name="decode.angle.sigmoid")
    turns = graph.add_node("Add", turns, to_float32(ANGLE_SHIFT), name="decode.angle.shift")
    return graph.add_node("Mul", turns, to_float32(np.pi), name="decode.angle")


def _append_rotation(graph: Graph, offset: str, angle: str) -> str:
    def add_node(op: str, *operands: Operand, **attributes: int) -> str:
        return graph.add_node(op, *operands, name=f"decode.rotation.{op.lower()}", **attributes)

    cos, sin = add_node("Cos", angle), add_node("Sin", angle)
    x, y = graph.add_split(offset, (1, 1), axis=1, name="decode.rotation.split")
    rotated_x = add_node("Sub", add_node("Mul", x, cos), add_node("Mul", y, sin))
    return add_node("Concat", rotated_x, add_node("Add", add_node("Mul", x, sin), add_node("Mul", y, cos)), axis=1)


def _expand_constant(operand: Operand, *shape: int) -> Operand:
    """Expand a constant to [1, *shape, rows], because OpenCV before 4.7 cannot broadcast it."""
    return operand if isinstance(operand, str) else np.broadcast_to(operand, (1, *shape, operand.shape[-1])).copy()


def _concatenate_levels(graph: Graph, maps: Sequence[str], name: str) -> str:
    """Return [batch, channels, rows]."""
    levels = [
        graph.add_node("Reshape", tensor, to_int64(0, 0, -1), name=f"{name}.{level}")
        for level, tensor in enumerate(maps)
    ]
    return graph.add_node("Concat", *levels, axis=2, name=f"{name}.logits")


def _append_bin_mean(graph: Graph, box_logits: str, bin_count: int) -> str:
    """Return the distances. Bins go last, where Softmax means the same in every opset.

    A GPU may round the operands of a convolution or MatMul to TF32, so the mean is a product and a reduction. OpenCV
    before 4.7 multiplies only by a scalar, by channel or by a constant of the same shape, and has no ReduceSum.
    """
    bins = graph.add_node("Reshape", box_logits, to_int64(0, SIDE_COUNT, bin_count, -1), name="decode.sides")
    bins = graph.add_node("Transpose", bins, perm=(0, 1, 3, 2), name="decode.bins")
    probabilities = graph.add_node("Softmax", bins, axis=3, name="decode.softmax")
    probabilities = graph.add_node("Transpose", probabilities, perm=(0, 3, 1, 2), name="decode.probabilities")
    weights = bin_count * np.arange(bin_count, dtype=np.float32).reshape(1, -1, 1, 1)
    terms = graph.add_node("Mul", probabilities, weights, name="decode.terms")
    return graph.add_reduction("ReduceMean", terms, axis=1, keepdims=0, name="decode.mean")


def _make_grid(head: AnchorFreeHead, size: Size) -> tuple[Operand, Operand]:
    """Return the cell centers, [1, 2, rows], and the strides, [1, 1, rows]."""
    centers, strides = head.make_grid(size)
    return np.ascontiguousarray(centers.T[None]), strides.T[None]


def _append_grid(graph: Graph, maps: Sequence[str], head: AnchorFreeHead) -> tuple[Operand, Operand]:
    """Like `_make_grid`, from the shapes of `maps`."""
    levels = []
    for level, (tensor, stride) in enumerate(zip(maps, head.strides, strict=True)):
        name = f"decode.{level}.grid"
        columns, rows = append_cell_indices(graph, tensor, (1, 1, -1), name)
        strides = graph.add_node("Expand", to_int64(stride), graph.add_node("Shape", rows, name=name), name=name)
        levels.append(graph.add_node("Concat", columns, rows, strides, axis=1, name=name))
    grid = graph.add_node("Concat", *levels, axis=2, name="decode.grid")
    grid = graph.add_node("Cast", grid, to=TensorProto.FLOAT, name="decode.grid")
    corners, strides = graph.add_split(grid, (2, 1), axis=1, name="decode.grid")
    return graph.add_node("Add", corners, to_float32(0.5), name="decode.centers"), strides
