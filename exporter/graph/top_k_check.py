"""Comparing the top-k selection at the end of a graph with `exporter.core.nms`."""

import numpy as np
import onnx

from exporter.core.boxes import Size
from exporter.core.head import Head
from exporter.core.nms import Thresholds, select_candidates
from exporter.core.output_spec import BOX_COLUMNS, FINAL_COLUMN_COUNT, SCORE_COLUMNS, OutputSpec
from exporter.errors import CheckError, ExporterError
from exporter.graph.core import Graph, declare_tensor, get_dims
from exporter.graph.session import Session
from exporter.graph.top_k import ROWS_TENSOR, append_top_k


def append_verified_top_k(network: Graph, head: Head, size: Size) -> Graph:
    """Like `append_top_k`, but raise `CheckError` unless the new nodes are valid and select exactly."""
    graph = append_top_k(network, head.output_spec)
    onnx.checker.check_model(graph.serialize_model(), full_check=True)
    if not is_exact_top_k(graph, ROWS_TENSOR, head.output_spec, head.get_output_shapes(size)[0]):
        raise CheckError("the graph's top-k selection differs from the reference. Nothing was written")
    return graph


def is_exact_top_k(graph: Graph, rows_tensor: str, spec: OutputSpec, shape: tuple[int, ...]) -> bool:
    """Return whether the nodes from `rows_tensor` to the first output select as `select_candidates` does.

    `graph` is in FP32. `spec` and `shape` describe one image's `rows_tensor`.
    """
    tail, random = graph.copy_graph(), np.random.default_rng(0)
    tail.inputs, tail.outputs = [declare_tensor(rows_tensor, None)], [declare_tensor(graph.outputs[0].name, None)]
    output = random.random((get_dims(graph.inputs[0])[0] or 2, *shape), np.float32)
    # Distinct scores, with several classes of one row among the best.
    for rows in spec.get_rows(output):
        scores = rows[:, SCORE_COLUMNS]
        scores *= 0.25
        best_scores = scores[:: max(1, len(scores) // spec.default_thresholds.max_det), :8]
        best_scores[:] = 0.5 + random.permutation(best_scores.size).reshape(best_scores.shape) / (2 * best_scores.size)
    try:
        (final_rows,) = Session(tail.serialize_model(), threads=1)({rows_tensor: output})
    except ExporterError:
        return False
    if final_rows.shape[::2] != (len(output), FINAL_COLUMN_COUNT + spec.extra_column_count):
        return False
    thresholds, has_corners = (
        Thresholds(conf_thres=0.25, max_det=final_rows.shape[1]),
        spec.to_final_rows().box_format == "xyxy",
    )
    for actual, rows, columns in zip(
        final_rows, spec.get_rows(output), output.swapaxes(spec.column_axis, -1), strict=True
    ):
        selected = select_candidates(rows, spec, thresholds)
        boxes = selected.xyxy if has_corners else rows[selected.row_index, BOX_COLUMNS]
        extras = columns[selected.row_index, rows.shape[1] :]
        expected = np.column_stack([boxes, selected.confidence, selected.class_id, extras])
        if not np.allclose(actual[: len(expected)], expected, rtol=0, atol=1e-6):
            return False
    return True
