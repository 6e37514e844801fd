"""Inferring the task and layout of another tool's ONNX file from its declared shapes and metadata."""

import onnx

from exporter.core.input_spec import IMAGENET, LETTERBOX
from exporter.core.model_contract import ModelContract
from exporter.errors import InputError
from exporter.families.yolov5.head import (
    CLASSIFICATION_SPEC,
    DETECTION_SPEC,
    OBJECTNESS,
    Yolov5Head,
    make_segmentation_spec,
)
from exporter.graph.core import Graph, get_dims
from exporter.graph.geometry import trace_geometry
from exporter.graph.onnx_file import read_stride


def infer_onnx_contract(model: onnx.ModelProto, names: tuple[str, ...]) -> ModelContract:
    """Raise `InputError` unless the outputs have the shapes of a YOLOv5 export."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    shapes = [get_dims(value) for value in model.graph.output]
    ranks, first_shape = [len(shape) for shape in shapes], shapes[0] or [None] * 3
    column_count, head = first_shape[-1], None
    if ranks == [2] and "stride" in metadata:  # without upstream's metadata, [batch, n] may be any image model's
        task, spec = "classify", CLASSIFICATION_SPEC
        if num_classes := column_count or len(names):
            head = Yolov5Head((), (), num_classes, read_stride(metadata))
    elif ranks == [3, 4]:
        task, spec = "segment", make_segmentation_spec(shapes[1][1] or _count_prototypes(model))
    elif any(rank != 5 for rank in ranks[1:]):  # old exports add each level's logits
        raise InputError(
            f"it has {len(ranks)} outputs, as another tool's NMS models do. Export from the checkpoint instead"
        )
    else:
        task, spec = "detect", DETECTION_SPEC
    if spec.has_boxes and (len(first_shape) != 3 or (column_count is not None and column_count <= OBJECTNESS + 1)):
        raise InputError(
            "its output is not [batch, rows, 5 + classes], so it is not a YOLOv5 detector with the decode in it"
        )
    if names and column_count is not None and spec.count_classes(column_count) != len(names):
        raise InputError(
            f"it names {len(names)} classes but has {column_count} values per row, so its head is not YOLOv5's"
        )
    return ModelContract(Yolov5Head.family_name, task, LETTERBOX if spec.has_boxes else IMAGENET, spec, head)


def _count_prototypes(model: onnx.ModelProto) -> int:
    name = model.graph.output[1].name
    if channel_count := trace_geometry(Graph.from_model(model))[name].channels:
        return channel_count
    raise InputError(f"the channel count of {name} is unknown. Export from the checkpoint instead")
