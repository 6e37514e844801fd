"""Load the pickled module tree that upstream YOLOv5 or YOLOv7 saves as a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from exporter.core.class_names import parse_stored_names
from exporter.families.yolov5 import yolov7
from exporter.families.yolov5.block_table import BODY_BLOCKS
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.families.yolov5.wrappers import WRAPPER_CLASSES, unwrap_record
from exporter.model.input_channels import adapt_to_rgb, check_channel_normalization
from exporter.model.measurement import PROBE_SIZE, compute_strides, measure_network
from exporter.model.network import Detect, Network, Source
from exporter.model.rebuild import (
    ModifiedModelError,
    UnsupportedModelError,
    check_module_unmodified,
    check_size,
    get_children,
    rebuild_module,
    resolve_sources,
)
from exporter.model.trained import Checkpoint
from exporter.model.training_metadata import (
    TORCHVISION_TRANSFORMS,
    TrainingMetadata,
    make_checkpoint,
    read_transforms,
    select_weights,
)
from exporter.model.unpickler import PickledObject, read_float

_MODEL_CLASSES = {f"models.yolo.{kind}Model" for kind in ("", "Detection", "Segmentation", "Classification")}
_HEAD_CHILDREN = {"models.yolo.Detect": {"m"}, "models.yolo.Segment": {"m", "proto"}}
_TRANSFORM_CLASSES = {
    *(f"utils.augmentations.{name}" for name in ("CenterCrop", "ToTensor")),
    *TORCHVISION_TRANSFORMS,
}
CLASSES = {*_MODEL_CLASSES, *_HEAD_CHILDREN, *yolov7.CLASSES, *_TRANSFORM_CLASSES, *WRAPPER_CLASSES}
"""The classes that a pickle may name, besides the blocks and torch's layers."""


def load_upstream_checkpoint(content: object, sha256: str, ema: bool = True) -> Checkpoint | None:
    """Build the model from the unpickled `content`, or return None if it holds no YOLOv5 model."""
    entries, weights = select_weights(content, ema)
    model = unwrap_record(entries.get(weights))
    if not isinstance(model, PickledObject) or model.kind not in _MODEL_CLASSES:
        return None
    check_module_unmodified(model, "the model", {"model"})
    *body, last_layer = get_children(get_children(model)["model"]).values()
    check_size(model)
    is_classifier, path = last_layer.kind == "models.common.Classify", f"model.{len(body)}"
    layers = [rebuild_module(layer, f"model.{index}", BODY_BLOCKS) for index, layer in enumerate(body)]
    sources = resolve_sources([*body, last_layer])
    if last_layer.kind == "models.yolo.Detect" and not get_children(last_layer):
        layers.append(_extract_v1_head(layers, sources))
    elif last_layer.kind in yolov7.HEAD_CLASSES:
        layers.append(yolov7.fold_implicit_layers(_rebuild_head(yolov7.to_plain_head(last_layer), path), last_layer))
        yolov7.remove_auxiliary_branch(layers, sources)
    else:
        layers.append(
            rebuild_module(last_layer, path, BODY_BLOCKS) if is_classifier else _rebuild_head(last_layer, path)
        )
    network = Network(layers, sources).eval()
    remarks = adapt_to_rgb(network)
    names = parse_stored_names(model.state.get("names"))
    if is_classifier:
        deepest_stride, (shape,) = measure_network(network)
        head = Yolov5Head((), (), shape[1], deepest_stride)
    else:
        head = _infer_head(network, last_layer.state, len(names))
        if yolov7.is_yolov7([*body, last_layer]):
            head = yolov7.convert_head(head, last_layer)
    options = entries.get("opt")
    checkpoint = make_checkpoint(
        network,
        head,
        TrainingMetadata(
            weights,
            names,
            options.state if isinstance(options, PickledObject) else options,
            model.state.get("hyp"),
            read_transforms(model),
        ),
        sha256,
        remarks,
    )
    check_channel_normalization(checkpoint.preprocessing, remarks)
    return replace(checkpoint, fitness=read_float(entries.get("best_fitness")))


def _extract_v1_head(layers: list[nn.Module], sources: list[Source]) -> Detect:
    """Move the head's convolutions, which release v1.0 stores as separate layers, from `layers` into a head."""
    *body_sources, indices = sources
    read_by_body = {index for source in body_sources for index in np.ravel(source)}
    if isinstance(indices, int) or any(type(layers[i]) is not nn.Conv2d or i in read_by_body for i in indices):
        raise ModifiedModelError("the head is that of YOLOv5 v1.0, but its inputs are not one convolution per level")
    head = Detect(nn.ModuleList(layers[index] for index in indices))
    for index in indices:
        layers[index] = nn.Identity()
    return head


def _rebuild_head(record: PickledObject, path: str) -> Detect:
    if record.kind not in _HEAD_CHILDREN:
        raise UnsupportedModelError(f"its last layer is a {record.kind}, not a head")
    check_module_unmodified(record, "the head", _HEAD_CHILDREN[record.kind])
    children = get_children(record)
    modules = {
        name: rebuild_module(children[name], f"{path}.{name}", BODY_BLOCKS) for name in _HEAD_CHILDREN[record.kind]
    }
    convs = modules["m"]
    if not isinstance(convs, nn.ModuleList) or any(type(conv) is not nn.Conv2d for conv in convs):
        raise ModifiedModelError("the head is not the stock one: it has more than a convolution per level")
    return Detect(convs, modules.get("proto"))


def _infer_head(network: Network, head_state: Mapping[str, Any], name_count: int) -> Yolov5Head:
    """Describe the head from its stored tensors and the measured output shapes."""
    anchors = np.array(head_state["_buffers"]["anchors"], np.float64)
    stored_strides = {**head_state, **head_state["_buffers"]}.get("stride")
    head_layer: Any = network.model[-1]
    deepest_stride, shapes = measure_network(network, head_layer.m)
    _, num_masks, mask_height, _ = shapes.pop() if "proto" in head_state["_modules"] else (0, 0, PROBE_SIZE // 4, 0)
    strides = compute_strides(shapes, stored_strides)
    if anchors.shape[::2] != (len(strides), 2) or not (np.isfinite(anchors) & (anchors >= 0)).all():
        raise UnsupportedModelError(
            f"the head's anchors have shape {anchors.shape}; expected ({len(strides)}, N, 2) with finite values >= 0"
        )
    row_length, remainder = divmod(shapes[0][1], anchors.shape[1])
    num_classes = row_length - OBJECTNESS - 1 - num_masks
    # Either count may be stale. When neither fits, the extra outputs are not classes.
    if remainder or num_classes < 1 or num_classes not in (head_state.get("nc"), name_count):
        raise ModifiedModelError(
            f"the head is not the stock one: it has {row_length} outputs per anchor "
            f"for {head_state.get('nc')} classes, as forks with landmarks or angles do"
        )
    pixel_anchors = (anchors * np.reshape(strides, (-1, 1, 1))).tolist()
    levels = tuple(tuple((w, h) for w, h in level) for level in pixel_anchors)
    return Yolov5Head(
        strides,
        levels,
        num_classes,
        deepest_stride if deepest_stride > max(strides) else None,
        num_masks,
        PROBE_SIZE // mask_height,
    )
