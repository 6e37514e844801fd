"""Finding the decoded rows in an ONNX file of the `ultralytics` package that ends in NMS or a top-k selection.

With the rows as its output, such a file gets the sparse head, any thresholds, and every stage of the gate.
"""

from dataclasses import replace

import onnx

from exporter.core.boxes import Size
from exporter.core.model_contract import ModelContract
from exporter.core.output_spec import BOX_COLUMN_COUNT, Nms
from exporter.families.anchor_free.head import get_anchor_free_head
from exporter.families.anchor_free.head_probe import probe_head
from exporter.graph.core import Graph, declare_tensor, get_attributes, get_dims, is_flat_standard_graph, to_float32
from exporter.graph.fp32 import convert_to_fp32
from exporter.graph.top_k_check import is_exact_top_k


def remove_package_selection(model: onnx.ModelProto, contract: ModelContract, size: Size) -> ModelContract:
    """Return the contract of the rows, or `contract`, that of the output, if the decode or selection is unknown."""
    graph = Graph.from_model(model)
    rows_tensor, parts = _find_rows(graph, has_extras=bool(contract.output_spec.extra_columns))
    if not parts or not is_flat_standard_graph(model):
        return contract
    batch_size = get_dims(graph.inputs[0])[0]
    for box_format in ("xyxy", "cxcywh"):
        network = _make_rows_graph(graph, parts, has_corners=box_format == "xyxy")
        if graph_head := probe_head(convert_to_fp32(network), (batch_size or 1, *size)):
            break
    else:
        return contract
    head = get_anchor_free_head(graph_head.head)
    one_to_one_head, shape = replace(head, is_one_to_one=True), head.get_output_shapes(size)[0]
    if nms := _read_nms_settings(graph):
        spec = replace(head.output_spec, default_thresholds=nms)
    elif is_exact_top_k(
        convert_to_fp32(graph), rows_tensor, replace(one_to_one_head.output_spec, box_format=box_format), shape
    ):
        head, spec = one_to_one_head, one_to_one_head.output_spec
    else:
        return contract
    network.outputs[0] = declare_tensor(network.outputs[0].name, [batch_size, shape[0], None])
    return replace(contract, output_spec=spec, head=head, rows_model=network.to_model())


def _find_rows(graph: Graph, *, has_extras: bool) -> tuple[str, list[str]]:
    """Return the Concat of boxes, sigmoids and any extra values along the columns, and those parts. Or no parts."""
    sigmoids = {node.output[0] for node in graph.nodes if node.op_type == "Sigmoid"}
    parts_by_tensor: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.op_type == "Concat" and get_attributes(node)["axis"] == 1:
            parts = [*parts_by_tensor.get(node.input[0], node.input[:1]), *node.input[1:]]
            if len(parts) > 1 and parts[1] in sigmoids:
                parts_by_tensor[node.output[0]] = parts
    return next(((name, parts) for name, parts in parts_by_tensor.items() if len(parts) == 2 + has_extras), ("", []))


def _make_rows_graph(graph: Graph, parts: list[str], *, has_corners: bool) -> Graph:
    """Return `graph` with the concatenated `parts` as its first output, in FP32 and with centers and sizes."""
    network = graph.copy_graph()
    boxes, *columns = (network.add_node("Cast", name, to=onnx.TensorProto.FLOAT) for name in parts)
    if has_corners:
        start, end = network.add_split(boxes, [BOX_COLUMN_COUNT // 2] * 2, axis=1, name="corners")
        center = network.add_node("Mul", network.add_node("Add", start, end), to_float32(0.5))
        boxes = network.add_node("Concat", center, network.add_node("Sub", end, start), axis=1)
    network.outputs[0] = declare_tensor(network.add_node("Concat", boxes, *columns, axis=1, name="rows"), None)
    return network.prune_unused()


def _read_nms_settings(graph: Graph) -> Nms | None:
    """Return the settings of the package's NMS. It is per class if it offsets the boxes by their class ids."""
    nodes, max_det = {node.op_type: node for node in graph.nodes}, get_dims(graph.outputs[0])[1]
    if "NonMaxSuppression" not in nodes or "Greater" not in nodes or not max_det:
        return None
    boxes, _, _, iou_thres, *_ = *nodes["NonMaxSuppression"].input, "", ""
    conf_thres = nodes["Greater"].input[1]
    if any(name not in graph.constants or graph.constants[name].size != 1 for name in (conf_thres, iou_thres)):
        return None
    box_graph = graph.copy_graph()
    box_graph.outputs = [declare_tensor(boxes, None)]
    is_agnostic = all(node.op_type != "ArgMax" for node in box_graph.prune_unused().nodes)
    conf, iou = (round(float(graph.constants[name].item()), 6) for name in (conf_thres, iou_thres))
    return Nms(conf, iou, max_det, is_agnostic)
