"""Deviations from YOLOv5's contract that show in a graph's nodes but not in the values of its output."""

from exporter.errors import InputError
from exporter.families.yolov5.head import OBJECTNESS
from exporter.families.yolov5.row_layout import CLASS_INDEX_FAULT, make_layout_error
from exporter.graph.core import Graph
from exporter.graph.decode_isolation import find_last_convolutions
from exporter.graph.input_scale import VALUE_PRESERVING_OPS, check_input_scale
from exporter.graph.onnx_file import OnnxFile
from exporter.graph.qdq import get_constants_for_shapes


def check_graph_contract(file: OnnxFile, graph: Graph, *, has_standard_decode: bool) -> None:
    """Raise `InputError` if `graph`, that of `file`, would be fed or read wrongly."""
    check_input_scale(graph, file.path)
    if file.contract.task == "classify":
        if _ends_in_softmax(graph):
            raise InputError(
                f"{file.path}: its output is probabilities from a Softmax, not a YOLOv5 classifier's logits. "
                "Export from the checkpoint with yolo-export"
            )
    elif not has_standard_decode and file.contract.task == "detect" and file.num_classes:
        column_count = OBJECTNESS + 1 + file.num_classes
        if file.num_classes == 1 and any(node.op_type == "ArgMax" for node in graph.nodes):
            raise make_layout_error(file.path, CLASS_INDEX_FAULT)
        if not file.names and _drops_one_column(graph, column_count):
            fault = f"its head computes {column_count + 1} values per row and it outputs {column_count}"
            raise make_layout_error(file.path, f"{fault}, as when objectness is merged into the class scores")


def _ends_in_softmax(graph: Graph) -> bool:
    producers = graph.get_producers()
    node = producers.get(graph.outputs[0].name)
    while node is not None and node.op_type in VALUE_PRESERVING_OPS:
        node = producers.get(node.input[0])
    return node is not None and node.op_type == "Softmax"


def _drops_one_column(graph: Graph, column_count: int) -> bool:
    constants = get_constants_for_shapes(graph)
    counts = [len(constants[conv.input[1]]) for conv in find_last_convolutions(graph) if conv.input[1] in constants]
    return bool(counts) and all(count % column_count and not count % (column_count + 1) for count in counts)
