"""The end of a one-to-one model: its best pairs of row and class, in the layout of `OutputSpec.to_final_rows`."""

from typing import Any

from onnx import TensorProto

from exporter.core.output_spec import BOX_COLUMN_COUNT, FINAL_COLUMN_COUNT, OutputSpec
from exporter.graph.core import Graph, Operand, declare_tensor, get_dims, to_float32, to_int64
from exporter.graph.outputs import OUTPUT

ROWS_TENSOR = f"{OUTPUT}.rows"
"""The decoded rows of a graph that ends in the selection, whose result takes the output's name."""


def append_top_k(network: Graph, spec: OutputSpec) -> Graph:
    """Append the selection to a graph whose first output has its columns first.

    The k best rows hold the k best pairs, so two small selections replace one over all scores. A graph of dynamic size
    has rows of zeros appended first, so that its output has k rows however small the image is.
    """
    graph = network.rename_tensor(OUTPUT, ROWS_TENSOR)
    _, column_count, row_count = get_dims(network.outputs[0])
    assert column_count and spec.axis_order == "columns_first"
    max_det, class_count = spec.default_thresholds.max_det, spec.count_classes(column_count)
    count = min(max_det, row_count or max_det)

    def add_node(op: str, *operands: Operand, **attributes: Any) -> str:
        return graph.add_node(op, *operands, name=f"top_k.{op.lower()}", **attributes)

    def gather_columns(tensor: str, indices: str, channel_count: int) -> str:
        return add_node("GatherElements", tensor, add_node("Expand", indices, to_int64(1, channel_count, 1)), axis=2)

    rows = ROWS_TENSOR if row_count else add_node("Pad", ROWS_TENSOR, to_int64(0, 0, 0, 0, 0, count))
    sizes = list(filter(None, (BOX_COLUMN_COUNT, class_count, spec.extra_column_count)))
    boxes, scores, *extras = graph.add_split(rows, sizes, axis=1, name="top_k.split")
    best_scores = graph.add_reduction("ReduceMax", scores, axis=1, name="top_k.best")
    _, best_rows = graph.add_top_k(best_scores, count, axis=2, name="top_k.rows")
    pair_scores = add_node("Reshape", gather_columns(scores, best_rows, class_count), to_int64(0, 1, -1))
    confidence, pairs = graph.add_top_k(pair_scores, count, axis=2, name="top_k.pairs")
    class_id = add_node("Div", pairs, to_int64(count))
    row_index = gather_columns(best_rows, add_node("Sub", pairs, add_node("Mul", class_id, to_int64(count))), 1)
    boxes = gather_columns(boxes, row_index, BOX_COLUMN_COUNT)
    if spec.to_final_rows().box_format == "xyxy":
        center, size = graph.add_split(boxes, (2, 2), axis=1, name="top_k.box")
        half_size = add_node("Mul", size, to_float32(0.5))
        boxes = add_node("Concat", add_node("Sub", center, half_size), add_node("Add", center, half_size), axis=1)
    extras = [gather_columns(tensor, row_index, spec.extra_column_count) for tensor in extras]
    columns = boxes, confidence, add_node("Cast", class_id, to=TensorProto.FLOAT), *extras
    add_node("Transpose", add_node("Concat", *columns, axis=1), perm=(0, 2, 1))
    graph.rename_last_output(OUTPUT)
    batch = network.outputs[0].type.tensor_type.shape.dim[0]
    graph.outputs[0] = declare_tensor(
        OUTPUT, [batch.dim_param or batch.dim_value, count, FINAL_COLUMN_COUNT + spec.extra_column_count]
    )
    return graph


def remove_top_k(graph: Graph) -> Graph:
    """Undo `append_top_k`, except for the declared shape of the first output."""
    network = graph.copy_graph()
    network.outputs[0] = declare_tensor(ROWS_TENSOR, None)
    return network.prune_unused().rename_tensor(ROWS_TENSOR, OUTPUT)
