"""Narrow anchor-free models for each task besides detection, saved as the `ultralytics` package saves them."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from exporter.families.anchor_free.head_layer import MultiLevelProto
from exporter.model.blocks import Classify, Proto
from exporter.model.network import Network
from tests.support.anchor_free import (
    HALF,
    WIDTH,
    make_branch,
    make_conv,
    make_random_detector,
    normalize_outputs,
    save_package_checkpoint,
    to_package_tree,
)
from tests.support.checkpoints import Model, make_foreign_class
from tests.support.checks import pair_same_detections

KEYPOINT_SHAPES = {"Pose": (17, 3), "Pose26": (5, 2)}
BOX_HEADS = ("Segment", "Segment26", "Pose", "Pose26", "OBB", "OBB26")
HEADS = (*BOX_HEADS, "Classify")
_EXTRA_COUNTS = {"Segment": HALF, "Segment26": HALF, "Pose": 51, "Pose26": 10, "OBB": 1, "OBB26": 1}


def save_task_checkpoint(path, head_name):
    detector = make_random_detector("26" if head_name.endswith("26") else "v8")
    network = copy.deepcopy(detector.network)
    torch.manual_seed(1)
    if head_name == "Classify":
        classifier = Classify(make_conv(), nn.AdaptiveAvgPool2d(1), nn.Dropout(0), nn.Linear(WIDTH, 3))
        classifier.linear.weight.data *= 20
        network = Network([*network.model[:8], classifier], list(range(-1, 8)))
        last_convs = []
    else:
        last_convs = _add_extra_branches(network.model[-1], head_name)
    normalize_outputs(network.train(), last_convs, detector.head)
    for _, conv in last_convs if head_name == "OBB26" else ():  # radians, of which a trained model has few
        conv.weight.data *= 0.3
        conv.bias.data *= 0.3
    tree = to_package_tree(Model(network.eval(), replace(detector.head, bin_count=1)))
    layer = tree.model[-1]
    layer.__class__ = make_foreign_class(f"ultralytics.nn.modules.head.{head_name}")
    layer.kpt_shape = KEYPOINT_SHAPES.get(head_name)
    if head_name == "Segment26":  # the package's class inherits these layers
        for name, child in layer.proto._modules.pop("proto").named_children():
            layer.proto.add_module(name, child)
        del layer.proto._modules["resize"]
    return save_package_checkpoint(path, tree)


def _add_extra_branches(layer, head_name):
    names = ("cv4", "one2one_cv4") if head_name.endswith("26") else ("cv4",)
    for name in names:
        setattr(layer, name, make_branch(_EXTRA_COUNTS[head_name]))
    mask_layers = (
        make_conv(kernel=3),
        nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2),
        make_conv(kernel=3),
        make_conv(WIDTH, HALF),
    )
    if head_name == "Segment":
        layer.proto = Proto(*mask_layers)
    elif head_name == "Segment26":
        layer.proto = MultiLevelProto(nn.ModuleList([make_conv(), make_conv()]), make_conv(kernel=3), *mask_layers)
    return [(name, level[-1]) for name in names for level in getattr(layer, name)]


def assert_same_predictions(actual, expected):
    """Compare the boxes, and the masks, keypoints or rotated boxes that go with them."""
    assert len(expected)
    expected = expected.keep_indices(np.array(pair_same_detections(actual, expected)))
    for name in ("keypoints", "xywhr"):
        assert (getattr(actual, name) is None) == (getattr(expected, name) is None)
        if getattr(expected, name) is not None:
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=0.01)
    for actual_mask, expected_mask in zip(actual.masks, expected.masks, strict=True):
        assert np.count_nonzero(actual_mask.array() != expected_mask.array()) <= 2
