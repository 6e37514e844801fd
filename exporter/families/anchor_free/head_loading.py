"""Rebuilding a pickled head, and describing it from the shapes that it outputs."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from exporter.families.anchor_free.classes import BODY_BLOCKS, HEAD_CLASSES
from exporter.families.anchor_free.head import SIDE_COUNT, AnchorFreeHead
from exporter.families.anchor_free.head_layer import BRANCH_NAMES, ONE_TO_ONE_PREFIX, Detect
from exporter.model.blocks import Classify
from exporter.model.measurement import PROBE_SIZE, compute_strides, measure_network
from exporter.model.network import Network
from exporter.model.rebuild import (
    ModifiedModelError,
    UnsupportedModelError,
    check_module_unmodified,
    get_children,
    read_tensor,
    rebuild_module,
)
from exporter.model.unpickler import PickledObject

_PREFIXES = ("", ONE_TO_ONE_PREFIX)
_KEYPOINT_CONVS = "cv4_kpts"
"""In YOLO26, the last convolutions of the keypoint branch."""
_UNUSED_CHILDREN = {"dfl", "flow_model", *(f"{prefix}cv4_sigma" for prefix in _PREFIXES)}
"""The decode's fixed bin values, and layers that only the pose loss reads."""


def rebuild_head(record: PickledObject, path: str) -> nn.Module:
    if BODY_BLOCKS.get(record.kind) is Classify:
        return rebuild_module(record, path, BODY_BLOCKS)
    if record.kind not in HEAD_CLASSES:
        raise UnsupportedModelError(f"its last layer is a {record.kind}, not a head")
    task = HEAD_CLASSES[record.kind]
    branch_names = BRANCH_NAMES[:2] if task == "detect" else BRANCH_NAMES
    stored_names = (*branch_names, _KEYPOINT_CONVS) if task == "pose" else branch_names
    names = {prefix + name for prefix in _PREFIXES for name in stored_names}
    check_module_unmodified(record, "the head", names | _UNUSED_CHILDREN | ({"proto"} if task == "segment" else set()))
    children = get_children(record)
    modules: dict[str, Any] = {
        name: rebuild_module(children[name], f"{path}.{name}", BODY_BLOCKS) for name in sorted(names & children.keys())
    }
    # Some releases drop a fused head's unused branches by replacing them with Identity.
    branches = {
        name: branch
        for name, branch in modules.items()
        if not all(isinstance(level, nn.Identity) for level in branch.children())
    }
    for prefix in _PREFIXES:
        for level, conv in zip(
            branches.get(f"{prefix}cv4", ()), branches.pop(prefix + _KEYPOINT_CONVS, ()), strict=False
        ):
            level.append(conv)
        if f"{prefix}cv2" not in branches:
            branches.pop(f"{prefix}cv4", None)
    proto = rebuild_module(children["proto"], f"{path}.proto", BODY_BLOCKS) if task == "segment" else None
    layer = Detect(**branches, proto=proto)
    branch_counts = {len(layer.get_branches(one_to_one=one_to_one)) for one_to_one in (False, True)}
    if branch_counts - {0} != {len(branch_names)} or not all(map(_ends_in_convolutions, branches.values())):
        raise ModifiedModelError("the head is not the stock one: each branch must end in a convolution per level")
    return layer


def _ends_in_convolutions(branch: nn.Module) -> bool:
    return all(isinstance(level, nn.Sequential) and type(level[-1]) is nn.Conv2d for level in branch.children())


def infer_head(network: Network, record: PickledObject) -> AnchorFreeHead:
    """Describe the last layer of `network`, which `rebuild_head` made of `record`."""
    layer = network.model[-1]
    if not isinstance(layer, Detect):
        deepest_stride, (shape,) = measure_network(network)
        return AnchorFreeHead((), shape[1], 0, deepest_stride=deepest_stride, task_name="classify")
    ordinary_branches = layer.get_branches(one_to_one=False)
    branches = ordinary_branches or layer.get_branches(one_to_one=True)
    deepest_stride, shapes = measure_network(network, [level[-1] for branch in branches.values() for level in branch])
    mask_shape = shapes.pop() if layer.proto is not None else None
    level_count, channel_counts = len(shapes) // len(branches), [shape[1] for shape in shapes]
    box_count, class_count, *extra_counts = channel_counts[::level_count]
    strides = compute_strides(shapes[:level_count], {**record.state, **record.state["_buffers"]}.get("stride"))
    head = AnchorFreeHead(
        strides,
        class_count,
        bin_count=box_count // SIDE_COUNT,
        is_one_to_one=not ordinary_branches,
        deepest_stride=deepest_stride if deepest_stride > max(strides) else None,
        task_name=HEAD_CLASSES[record.kind],
        extra_count=sum(extra_counts),
        has_direct_extras=record.kind.endswith(("Pose26", "OBB26")),
    )
    expected_extra_count = int(head.task_name == "obb")
    if mask_shape:
        head, expected_extra_count = replace(head, mask_stride=PROBE_SIZE // mask_shape[2]), mask_shape[1]
    elif head.task_name == "pose":
        keypoint_count, dimension = map(int, record.state["kpt_shape"])
        if dimension not in (2, 3):
            raise ModifiedModelError(f"the head's kpt_shape has {dimension} values per keypoint, expected 2 or 3")
        head, expected_extra_count = replace(head, keypoint_dimension=dimension), keypoint_count * dimension
    if channel_counts != replace(head, extra_count=expected_extra_count).get_logit_channels():
        raise ModifiedModelError(f"the head is not the stock one: its branches have {channel_counts} output channels")
    _check_bin_values(record, head.bin_count)
    return head


def _check_bin_values(record: PickledObject, bin_count: int) -> None:
    dfl = get_children(record).get("dfl")
    if dfl and "conv" in get_children(dfl):
        bin_values = read_tensor(get_children(dfl)["conv"], "weight", "the head's dfl.conv").numpy().ravel()
        if not np.array_equal(bin_values, np.arange(bin_count)):
            raise ModifiedModelError(f"the head is not the stock one: its bins have the values {bin_values.tolist()}")
