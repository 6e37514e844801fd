"""Backends that run only the network on the GPU: ONNX Runtime's CUDA provider, and PyTorch for masks and classes."""

import numpy as np
import onnxruntime
import pytest

from exporter.export import export
from exporter.graph.cuda_provider import CUDA_PROVIDER
from exporter.runtime import Detector
from tests.support.checkpoints import make_random_classifier, make_random_segmenter, save_checkpoint, to_upstream
from tests.support.checks import assert_same_detections

pytestmark = pytest.mark.gpu
needs_cuda_provider = pytest.mark.skipif(
    CUDA_PROVIDER not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)


@needs_cuda_provider
@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"batch_size": 4}, {"nms": True}], ids=str)
def test_cuda_provider_matches_the_cpu(gpu, exported, sample_images, settings):
    path = exported(**settings).onnx
    on_gpu, on_cpu = (Detector(path, device=device, conf_thres=0.35, max_det=10) for device in ("0", "cpu"))
    assert on_gpu.backend == f"ONNX Runtime on {gpu.name}"
    for result, image in zip(on_gpu.stream(sample_images), sample_images, strict=True):
        assert len(result.detections)
        assert_same_detections(result.detections, on_cpu(image))


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".onnx", marks=needs_cuda_provider)])
@pytest.mark.parametrize("make_model", [make_random_segmenter, make_random_classifier])
def test_masks_and_classes_match_the_cpu(gpu, make_model, suffix, sample_images, tmp_path):
    path = save_checkpoint(tmp_path / "model.pt", to_upstream(make_model()))
    if suffix == ".onnx":
        path = export(path, include=["onnx"]).onnx
    on_gpu, on_cpu = (Detector(path, device=device) for device in ("0", "cpu"))
    assert gpu.name in on_gpu.backend
    for image in sample_images[:3]:
        actual, expected = on_gpu(image).keep_first(5), on_cpu(image).keep_first(5)
        assert len(actual) == 5
        assert_same_detections(actual, expected)
        for actual_mask, expected_mask in zip(actual.masks, expected.masks, strict=True):
            assert np.mean(actual_mask.array() != expected_mask.array()) < 0.001
