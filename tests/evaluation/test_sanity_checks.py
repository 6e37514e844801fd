"""Rounding is simulated in PyTorch. It must pass, and faults must not."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from exporter.core.detections import Detections
from exporter.core.letterbox import to_tensor
from exporter.core.synthetic_images import make_synthetic_image
from exporter.evaluation.drift import get_row_strides, measure_drift
from exporter.evaluation.known_answer import make_probe_input
from exporter.evaluation.sanity_checks import find_detection_mismatch, find_output_mismatch
from exporter.export import export
from exporter.model.checkpoint import load_checkpoint

SIZE = (160, 160)


def to_fp16(values, axes=None):
    """TF32 has the same ten bits."""
    return values.half().float()


def to_int8(values, axes=(0, 1, 2, 3)):
    step = values.abs().amax(axes, keepdim=True).clamp(min=1e-12) / 127
    return (values / step).round() * step


def rounded(checkpoint, how):
    network = checkpoint.network.fuse_batch_norm()
    for conv in (layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)):
        conv.weight.data = how(conv.weight.data, (1, 2, 3))
        conv.register_forward_pre_hook(lambda _, inputs: how(inputs[0]))
    return replace(checkpoint, network=network)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "official/yolov5n.pt", "user/crops_6cls.pt", "variants/leaky_relu.pt"])
def test_rounding_passes_and_a_wrong_input_does_not(request, weights, tmp_path, name):
    path = request.getfixturevalue("real") / "weights" / name if name else weights
    manifest, checkpoint = (
        export(path, imgsz=SIZE, include=["onnx"], output_dir=tmp_path).manifest,
        load_checkpoint(path),
    )
    assert not find_output_mismatch(rounded(checkpoint, to_fp16).predict(make_probe_input(SIZE))[0], manifest)
    assert find_output_mismatch(checkpoint.predict(make_probe_input(SIZE) * 0)[0], manifest)

    # A quantised model's manifest records how far quantising moved it, on other images too.
    int8, other = rounded(checkpoint, to_int8), to_tensor([make_synthetic_image(1, SIZE)], SIZE)
    drift = measure_drift(
        int8.predict(other), checkpoint.predict(other), get_row_strides(manifest.head, SIZE), manifest.outputs
    )
    quantised = replace(manifest, precision="fp16", verification=replace(manifest.verification, drift=drift))
    rows = int8.predict(make_probe_input(SIZE))[0]
    assert not find_output_mismatch(rows, quantised)
    assert find_output_mismatch(rows[::-1], quantised)


def make_detections(*scores, shift=0):
    corners = np.arange(len(scores), dtype=np.float32)[:, None] * 100 + np.array([0, 0, 20, 20], np.float32) + shift
    return Detections(corners, np.array(scores, np.float32), np.zeros(len(scores), np.int64))


@pytest.mark.parametrize(
    ("actual", "expected", "max_det", "problem"),
    [
        (make_detections(0.8, shift=2), make_detections(0.9, 0.26), 9, None),
        (make_detections(), make_detections(0.3), 9, None),
        (make_detections(0.9, 0.9, 0.9, 0.9), make_detections(0.9), 1, None),
        (make_detections(), make_detections(0.9), 9, "1 of 1 confident detections are missing"),
        (make_detections(0.9, 0.9), make_detections(), 9, "2 of 2 confident detections should not be there"),
        (make_detections(0.9, shift=40), make_detections(0.9), 9, "1 of 1 confident detections are missing"),
    ],
)
def test_detections_may_flip_at_a_threshold_but_not_vanish(actual, expected, max_det, problem):
    assert find_detection_mismatch(actual, expected, 0.25, max_det) == problem
