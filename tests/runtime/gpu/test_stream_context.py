"""Our use of the driver and of TensorRT, against stand-ins for both."""

import gc
import threading
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import CheckError, ExporterError, InputError
from exporter.export import Nms
from exporter.runtime import Detector
from tests.support.checks import assert_same_detections, run_python


@pytest.fixture
def detector(pretend_engine, onnx_file):
    return Detector(pretend_engine(onnx_file), max_det=5)


def test_warm_batch_is_one_graph_launch_and_one_wait(detector, driver, sample_images):
    for _ in range(2):
        detector(sample_images[0])
    before = driver.calls.copy()
    detector(sample_images[0][::-1])
    assert driver.calls - before == Counter(
        ["cuCtxPushCurrent", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxPopCurrent"]
    )
    assert driver.depth == 0


def test_next_batch_is_uploaded_while_one_is_in_the_network(pretend_engine, onnx_file, libraries, sample_images):
    detector = Detector(pretend_engine(onnx_file), max_det=1, threads=4)
    assert libraries["tensorrt"].contexts == 1
    both_inside = threading.Barrier(2, timeout=20)
    libraries["tensorrt"].tamper = lambda outputs: (both_inside.wait(), outputs)[1]
    assert len(list(detector.stream(sample_images[:2]))) == 2
    assert libraries["tensorrt"].contexts == 2


def test_dynamic_engine_runs_a_partial_batch_without_padding(pretend_engine, exported, libraries, sample_images):
    detector = Detector(pretend_engine(exported(dynamic=True).onnx), batch_size=4, imgsz=(32, 64), max_det=1)
    libraries["tensorrt"].runs.clear()
    detector.detect_batch(sample_images[:7])
    assert libraries["tensorrt"].runs == [(4, 3, 32, 64), (3, 3, 32, 64)]


@pytest.mark.parametrize("package", ["tensorrt", "tensorrt-rtx"])
def test_engine_that_cannot_be_captured_still_runs(
    pretend_engine, onnx_file, libraries, sample_images, caplog, package
):
    libraries[package].capturable = False
    detector = Detector(pretend_engine(onnx_file, package), max_det=5)
    for _ in range(2):
        assert_same_detections(
            detector(sample_images[0]), Detector(onnx_file, device="cpu", max_det=5)(sample_images[0])
        )
    assert caplog.text.count("without a CUDA graph") == 1


def test_everything_is_freed_with_the_detector(pretend_engine, onnx_file, driver, sample_images):
    Detector(pretend_engine(onnx_file), max_det=1).detect_batch(sample_images[4:7])
    gc.collect()
    assert not driver.allocations
    assert driver.calls["cuGraphExecDestroy"] == driver.calls["cuGraphInstantiate"] > 0
    assert driver.calls["cuStreamDestroy"] == driver.calls["cuStreamCreate"]


def test_out_of_memory_error_is_recoverable(detector, driver, sample_images):
    before = list(detector(sample_images[0]))
    driver.free_bytes = 10**6
    with pytest.raises(ExporterError, match="out of memory"):
        detector(np.zeros((1000, 1000, 3), np.uint8))
    assert list(detector(sample_images[0])) == before


def test_graphs_are_dropped_when_staging_memory_is_reallocated_at_the_same_address(pretend_engine, onnx_file, driver):
    driver.reused_block_size = 1 << 22
    detector = Detector(pretend_engine(onnx_file), max_det=5)
    small, large = make_synthetic_image(0, (64, 64)), make_synthetic_image(1, (800, 800))
    expected = [list(detector(small)) for _ in range(2)][-1]
    addresses = set(driver.allocations)
    detector(large)
    assert set(driver.allocations) == addresses
    assert list(detector(small)) == expected


def test_nan_in_a_later_batch_is_an_error(detector, libraries, sample_images):
    libraries["tensorrt"].tamper = lambda outputs: [outputs[0] * np.nan]
    with pytest.raises(CheckError, match="NaN"):
        detector(sample_images[0])


def test_another_tools_fp16_engine_runs_with_numbers_for_names(
    pretend_engine, onnx_file, libraries, sample_images, caplog
):
    path = pretend_engine(onnx_file)
    path.with_suffix(".engine.json").unlink()
    (plan, (data, profile)), half = *libraries["tensorrt"].plans.items(), onnx.TensorProto.FLOAT16
    graph = (model := onnx.load_from_string(data)).graph
    graph.node.insert(0, onnx.helper.make_node("Cast", ["input"], ["images"], to=onnx.TensorProto.FLOAT))
    graph.node.append(onnx.helper.make_node("Cast", ["output0"], ["output"], to=half))
    for value, name in ((graph.input[0], "input"), (graph.output[0], "output")):
        value.name, value.type.tensor_type.elem_type = name, half
    libraries["tensorrt"].plans[plan] = model.SerializeToString(), profile
    detector = Detector(path, max_det=2)
    assert detector.names == ("0", "1", "2")
    assert "unchecked" in caplog.text
    expected = Detector(onnx_file, device="cpu", max_det=2)(sample_images[1])
    assert_same_detections(detector(sample_images[1]), expected, pixels=0.5, score=0.01)


@pytest.mark.parametrize("plugin", [False, True])
def test_built_in_nms_matches_the_cpu_and_rejects_other_thresholds(
    pretend_engine, exported, onnx_file, driver, libraries, sample_images, plugin
):
    path = pretend_engine(exported(batch_size=2, nms=Nms(0.3, 0.2, 9)).onnx, nms_plugin=plugin)
    counts = []
    for overrides in ({}, {"conf_thres": 0.6}, {"max_det": 2}):
        on_cpu = Detector(onnx_file, device="cpu", **{"conf_thres": 0.3, "iou_thres": 0.2, "max_det": 9} | overrides)
        batch = Detector(path, **overrides).detect_batch(sample_images[:3])
        for image, detections in zip(sample_images[:3], batch, strict=True):
            assert_same_detections(detections, on_cpu(image))
        counts.append(sum(map(len, batch)))
    assert counts[0] > max(counts[1:]) and min(counts) > 0, "each override must remove some detections, not all"
    assert bool(driver.calls["cuGraphLaunch"]) == plugin
    for overrides in (
        {"conf_thres": 0.25},
        {"iou_thres": 0.45},
        {"max_det": 10},
        {"classes": [0]},
        {"agnostic_nms": True},
    ):
        with pytest.raises(InputError, match="has NMS built in"):
            Detector(path, **overrides)
    detector = Detector(path)
    libraries["tensorrt"].tamper = lambda outputs: [np.full_like(outputs[0], -2), *outputs[1:]]
    with pytest.raises(CheckError, match=r"5,000.*--nms-plugin"):
        detector(sample_images[0])


def test_torch_stage_decodes_as_the_cpu_does(driver, weights, sample_images, monkeypatch):
    """torch runs on the CPU here, at its place in the stand-in's stream."""
    from exporter.runtime.gpu import torch_network as stage

    def describe_tensor(tensor, real=stage._describe_tensor):
        driver.allocations[tensor.data_ptr()] = tensor.nbytes
        return real(tensor)

    def enqueue(self, real=stage._Execution.enqueue_inference):
        driver.enqueue(self._stream, lambda: real(self))

    monkeypatch.setattr(stage, "open_torch_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(stage, "_describe_tensor", describe_tensor)
    monkeypatch.setattr(stage._Execution, "enqueue_inference", enqueue)
    monkeypatch.setattr(stage._Execution, "capture_graph", lambda *_: None)
    fakes = SimpleNamespace(synchronize=id, ExternalStream=lambda handle, _: handle, stream=nullcontext)
    for name, fake in vars(fakes).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    settings = {"imgsz": (96, 128), "max_det": 20}
    detections = Detector(weights, device="0", batch_size=2, **settings).detect_batch(sample_images[:3])
    for actual, image in zip(detections, sample_images, strict=False):
        assert_same_detections(actual, Detector(weights, device="cpu", **settings)(image))


def test_engine_path_imports_no_torch_triton_or_onnx():
    code = """
import sys
import exporter.runtime.gpu.load
print(sorted({"torch", "triton", "onnx", "onnxruntime"} & sys.modules.keys()))"""
    assert run_python(code).stdout == "[]\n"


def test_stand_in_api_is_a_subset_of_the_real_runtime(libraries):
    from tests.support import tensorrt_runtime as stand_in

    for name in ("Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig", "IRuntimeCache"):
        offered = {item for item in dir(getattr(stand_in, name)) if not item.startswith("_")}
        assert offered and offered <= set(dir(getattr(stand_in.real, name)))
