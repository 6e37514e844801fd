"""NMS at the end of a graph, with the contract of `exporter.core.nms` and outputs of a fixed shape."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from exporter.core.built_in_nms import NON_FINITE, OUTPUTS, OVERFLOW
from exporter.core.output_spec import CENTER_COLUMNS, FINAL_COLUMN_COUNT, SIZE_COLUMNS, Nms, OutputSpec
from exporter.graph.core import Graph, Operand, copy_message, declare_tensor, to_float32, to_int64
from trt_plugins.catalog import PLUGIN_NAME, PLUGIN_NAMESPACE

FINAL_ROWS_OUTPUT = "detections"
_EPSILON = 1e-30
_SENTINEL_BOX = (-2e6, -2e6, -1e6, -1e6)


def append_nms(network: Graph, spec: OutputSpec, nms: Nms) -> Graph:
    """Append NMS in standard operators. Each class has its own scores: offsetting boxes by class would round them.

    A runtime may look only at the best few thousand candidates, as TensorRT does. So one more is added, which overlaps
    nothing and scores least of all. If that sentinel is not kept although there is room, some were left out.
    """
    score_filter = ScoreFilter(network, spec, nms)
    add, count = score_filter.add_node, nms.max_det
    # The blanks after the sentinel give TopK enough to choose from, however small the image.
    extra_boxes, extra_scores = np.zeros((1, 1 + count, 4), np.float32), np.zeros((1, 1 + count, 1), np.float32)
    extra_boxes[0, 0], extra_scores[0, 0] = _SENTINEL_BOX, max(0.75 * nms.conf_thres, _EPSILON)
    batch_shape = add(
        "Concat", score_filter.add_slice(add("Shape", score_filter.rows), 0, 1, axis=0), to_int64(1, 1), axis=0
    )
    boxes, confidence, class_id = (
        add("Concat", add("Expand", extra, batch_shape), tensor, axis=1)
        for extra, tensor in (
            (extra_boxes, score_filter.boxes),
            (extra_scores, score_filter.confidence),
            (np.zeros_like(extra_scores, np.int32), score_filter.class_id),
        )
    )
    scores = add("Reshape", confidence, to_int64(0, 1, -1))
    if not nms.agnostic_nms:
        classes = np.arange(score_filter.num_classes, dtype=np.int32)[:, None]
        scores = add(
            "Where", add("Equal", add("Reshape", class_id, to_int64(0, 1, -1)), classes), scores, to_float32(0)
        )
    # OpenVINO also suppresses at an IoU equal to the threshold, which at zero would be every box.
    limits = to_int64(count), to_float32(max(nms.iou_thres, _EPSILON)), to_float32(0.5 * nms.conf_thres)
    selected = add("NonMaxSuppression", boxes, scores, *limits)

    # Runtimes list the kept boxes in different orders. Put their confidences back in row order, and sort those.
    shape = score_filter.add_slice(add("Shape", confidence), 0, 2, axis=0)
    image, row = (add("Gather", selected, np.array(column, np.int64), axis=1) for column in (0, 2))
    flat_indices = add("Add", add("Mul", image, score_filter.add_slice(shape, 1, 2, axis=0)), row)
    flat = add("Reshape", confidence, to_int64(-1))
    selected_scores = add(
        "ScatterElements",
        add("Expand", to_float32(0), add("Shape", flat)),
        flat_indices,
        add("Gather", flat, flat_indices),
    )
    selected_scores = add("Reshape", selected_scores, shape)
    row_scores = score_filter.add_slice(selected_scores, 1, None, axis=1)
    det_scores, order = score_filter.graph.add_top_k(row_scores, count, axis=1, name="nms.topk")
    order = add("Add", order, to_int64(1))

    is_detection = add("Greater", det_scores, to_float32(0))
    corners = add("Expand", add("Reshape", order, to_int64(0, -1, 1)), to_int64(1, 1, 4))
    det_boxes = add("GatherElements", boxes, corners, axis=1)
    det_boxes = add("Where", add("Reshape", is_detection, to_int64(0, -1, 1)), det_boxes, to_float32(0))
    det_classes = add("GatherElements", add("Reshape", class_id, to_int64(0, -1)), order, axis=1)
    det_classes = add("Where", is_detection, det_classes, np.zeros(1, np.int32))
    detection_count = score_filter.add_reduction("ReduceSum", add("Cast", is_detection, to=TensorProto.FLOAT), axis=1)
    is_full = add("Greater", detection_count, to_float32(count - 0.5))
    has_sentinel = add("Greater", score_filter.add_slice(selected_scores, 0, 1, axis=1), to_float32(0))
    detection_count = add("Where", add("Or", is_full, has_sentinel), detection_count, to_float32(OVERFLOW))
    total = score_filter.add_reduction("ReduceSum", add("Reshape", score_filter.row_sums, to_int64(0, -1)), axis=1)
    detection_count = add(
        "Cast",
        add("Where", score_filter.add_finite_check(total), detection_count, to_float32(NON_FINITE)),
        to=TensorProto.INT32,
    )
    for name, tensor in zip(OUTPUTS, (detection_count, det_boxes, det_scores, det_classes), strict=True):
        score_filter.graph.add_node("Identity", tensor, name=name)
    return score_filter.graph


def prepend_final_rows(graph: Graph) -> Graph:
    """Give a graph that ends in NMS a new first output: rows of x1, y1, x2, y2, confidence and class, then zeros."""
    result, (_, boxes, scores, classes) = graph.copy_graph(), OUTPUTS
    class_id = result.add_node("Cast", classes, to=TensorProto.FLOAT, name="nms.cast")
    columns = [result.add_node("Reshape", name, to_int64(0, -1, 1), name="nms.reshape") for name in (scores, class_id)]
    result.add_node("Concat", boxes, *columns, axis=2, name=FINAL_ROWS_OUTPUT)
    output = copy_message(graph.outputs[1])
    output.name, output.type.tensor_type.shape.dim[2].dim_value = FINAL_ROWS_OUTPUT, FINAL_COLUMN_COUNT
    result.outputs.insert(0, output)
    return result


def append_nms_plugin(network: Graph, spec: OutputSpec, nms: Nms) -> Graph:
    """Append the NMS plugin. TensorRT's process must have called `register_plugin` with the same settings."""
    score_filter = ScoreFilter(network, spec, nms)
    confidence = score_filter.add_node(
        "Where", score_filter.add_finite_check(score_filter.row_sums), score_filter.confidence, to_float32(np.nan)
    )
    inputs, outputs = [score_filter.boxes, confidence, score_filter.class_id], [*OUTPUTS, "nms.queue"]
    node = helper.make_node(PLUGIN_NAME, inputs, outputs, "nms", plugin_namespace=PLUGIN_NAMESPACE, aot=1)
    score_filter.graph.nodes.append(node)
    return score_filter.graph


class ScoreFilter:
    """The score filter: each row's corners, best class and confidence, which is zero unless it is a candidate."""

    def __init__(self, network: Graph, spec: OutputSpec, nms: Nms) -> None:
        self.graph, add = network.copy_graph(), self.add_node
        (output,) = network.outputs
        dims = output.type.tensor_type.shape.dim
        batch = dims[0].dim_param or dims[0].dim_value
        self.num_classes = spec.count_classes(dims[spec.column_axis].dim_value)
        self.rows = output.name if spec.axis_order == "rows_first" else add("Transpose", output.name, perm=(0, 2, 1))
        self.graph.outputs = [
            declare_tensor(OUTPUTS[0], [batch, 1], np.int32),
            declare_tensor(OUTPUTS[1], [batch, nms.max_det, 4]),
            declare_tensor(OUTPUTS[2], [batch, nms.max_det]),
            declare_tensor(OUTPUTS[3], [batch, nms.max_det], np.int32),
        ]
        center, size = (
            self.add_slice(self.rows, columns.start, columns.stop) for columns in (CENTER_COLUMNS, SIZE_COLUMNS)
        )
        half_size = add("Mul", size, to_float32(0.5))
        self.boxes = add("Concat", add("Sub", center, half_size), add("Add", center, half_size), axis=2)
        scores = self.add_slice(self.rows, spec.first_class_column, None)
        self.class_id = add("Cast", add("ArgMax", scores, axis=2), to=TensorProto.INT32)
        confidence = self.add_reduction("ReduceMax", scores)
        if (column := spec.objectness_column) is not None:
            objectness = self.add_slice(self.rows, column, column + 1)
            confidence = objectness if spec.score_rule == "objectness" else add("Mul", objectness, confidence)
        self.confidence = add(
            "Where", add("Greater", confidence, to_float32(nms.conf_thres)), confidence, to_float32(0)
        )
        self.row_sums = self.add_reduction("ReduceSum", self.rows)

    def add_node(self, op: str, *operands: Operand, **attributes: Any) -> str:
        return self.graph.add_node(op, *operands, name=f"nms.{op.lower()}", **attributes)

    def add_slice(self, tensor: str, start: int, stop: int | None, axis: int = 2) -> str:
        return self.add_node("Slice", tensor, to_int64(start), to_int64(stop or np.iinfo(np.int32).max), to_int64(axis))

    def add_reduction(self, op: str, tensor: str, axis: int = 2) -> str:
        return self.graph.add_reduction(op, tensor, axis, name=f"nms.{op.lower()}")

    def add_finite_check(self, tensor: str) -> str:
        return self.add_node("Less", self.add_node("Abs", tensor), to_float32(1 / _EPSILON))
