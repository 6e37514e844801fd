"""Engines that cannot be used, and the check on first use. The plans, the GPU and TensorRT are stand-ins."""

import sys

import numpy as np
import pytest

from exporter.errors import CheckError, InputError
from exporter.export import EngineOptions, Nms
from exporter.runtime import Detector
from exporter.runtime.gpu.engine_file import open_engine
from exporter.system.cache import get_cache_directory
from exporter.system.gpu import Gpu
from tests.support.checks import assert_same_detections, run_command

REBUILD = r"yolo-export --weights \S+model\.onnx --include engine"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"gpu": "Tesla T4", "min_sm": 75}, r"built for Tesla T4 \(SM 75\), and this GPU is Simulated GPU \(SM 86\)"),
        ({"min_sm": 89, "hardware_compatible": True}, r"built for SM 89 and later, and this GPU is .*SM 86"),
        ({"builder_version": "10.3.0"}, r"built with TensorRT 10\.3\.0, and this is TensorRT 10\.9\.0\.34"),
        ({"builder_version": "10.16.1.11", "version_compatible": True}, r"10\.16\.1\.11, and this is TensorRT 10\.9"),
    ],
)
def test_mismatch_names_both_sides_and_the_fix(pretend_engine, onnx_file, record, cause):
    with pytest.raises(InputError, match=f"{cause}.*{REBUILD}"):
        Detector(pretend_engine(onnx_file, **record))


@pytest.mark.parametrize(
    "record",
    [
        {"min_sm": 80, "hardware_compatible": True},
        {"builder_version": "10.3.0", "version_compatible": True},
        {"builder_version": "10.9.0.34.post1"},
    ],
)
def test_compatible_engine_loads(pretend_engine, onnx_file, record):
    assert Detector(pretend_engine(onnx_file, **record)).backend == "TensorRT 10.9.0.34 on Simulated GPU"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda plan: plan[:100], "truncated: it has 100 bytes of the 324"),
        (lambda plan: plan[:-1] + b"?", "damaged or was replaced"),
    ],
)
def test_damaged_or_foreign_file_is_named(pretend_engine, onnx_file, change, cause):
    path = pretend_engine(onnx_file)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=f"{cause}.*{REBUILD}"):
        Detector(path)


def test_rebuild_command_keeps_the_engine_shapes(pretend_engine, exported):
    path = pretend_engine(exported(dynamic=True).onnx, options=EngineOptions(max_shape=(3, 128, 256)), min_sm=75)
    with pytest.raises(InputError, match="--opt-shape=1x3x128x128 --max-shape=3x3x128x256"):
        Detector(path)


def test_tensorrt_error_is_included_in_the_message(pretend_engine, onnx_file, libraries):
    path = pretend_engine(onnx_file, "tensorrt-rtx", builder_version="1.2.0")
    libraries["tensorrt-rtx"].plans.clear()
    with pytest.raises(InputError, match=rf"TensorRT-RTX 1\.2\.0.*TensorRT-RTX 1\.7.*assertion failed.*{REBUILD}"):
        Detector(path)
    path.with_suffix(".engine.json").unlink()
    with pytest.raises(InputError, match=r"no manifest.*TensorRT-RTX 1\.7"):
        Detector(path)


def test_missing_tensorrt_is_named(pretend_engine, onnx_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(InputError, match="pip install tensorrt, or run"):
        Detector(pretend_engine(onnx_file))


@pytest.mark.parametrize("overrides", [{"imgsz": 256}, {"batch_size": 2}])
def test_shape_outside_the_profile_is_refused(pretend_engine, onnx_file, overrides):
    with pytest.raises(InputError, match="takes 1x3x128x128, not"):
        Detector(pretend_engine(onnx_file), **overrides)


def test_nms_engine_needs_its_manifest(pretend_engine, exported):
    path = pretend_engine(exported(nms=Nms(0.1)).onnx)
    path.with_suffix(".engine.json").unlink()
    with pytest.raises(InputError, match=r"num_dets.*needs \S+\.json beside it"):
        Detector(path)


def test_on_a_cpu_the_command_points_to_the_onnx_file(pretend_engine, onnx_file, images):
    result = run_command("yolo-run", pretend_engine(onnx_file), "--source", images, "--device", "cpu")
    assert result.returncode == 2
    assert "needs an NVIDIA GPU" in result.stderr
    assert "model.onnx" in result.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda rows: rows * np.nan, "NaN"),
        (np.zeros_like, "median centre error"),
        (lambda rows: np.roll(rows, 1, axis=1), "does not give the answer"),
        (lambda rows: rows * np.array([1, 1, 2, 2, 1, 1, 1, 1], np.float32), "median size error"),
    ],
)
def test_gross_error_fails_the_startup_check(pretend_engine, onnx_file, libraries, fault, cause):
    libraries["tensorrt"].tamper = lambda outputs: [fault(outputs[0])]
    with pytest.raises(CheckError, match=cause):
        Detector(pretend_engine(onnx_file))


def test_nms_engine_that_finds_nothing_is_stopped(pretend_engine, exported, libraries):
    libraries["tensorrt"].tamper = lambda outputs: list(map(np.zeros_like, outputs))
    with pytest.raises(CheckError, match="confident detections are missing"):
        Detector(pretend_engine(exported(nms=Nms(0.1)).onnx))


def test_nms_engine_with_wrong_class_ids_is_stopped(pretend_engine, exported, libraries):
    libraries["tensorrt"].tamper = lambda outputs: [*outputs[:3], (outputs[3] + 1) % 3]
    with pytest.raises(CheckError, match="confident detections are missing"):
        Detector(pretend_engine(exported(nms=Nms(0.1)).onnx))


def test_wrong_middle_slot_fails_the_startup_check(pretend_engine, exported, libraries):
    libraries["tensorrt"].tamper = lambda outputs: [outputs[0] * np.float32([1, 1, 0, 1])[:, None, None]]
    with pytest.raises(CheckError, match="in batch slot 2"):
        Detector(pretend_engine(exported(batch_size=4).onnx))


def test_jetson_refuses_a_hardware_compatible_plan(pretend_engine, onnx_file):
    file = open_engine(pretend_engine(onnx_file, min_sm=80, hardware_compatible=True))
    with pytest.raises(InputError, match=f"a Jetson does not support.*{REBUILD}"):
        file.check_gpu(Gpu(0, "Orin", 87))


def test_dynamic_tensorrt_rtx_plan_gets_its_activation_memory_from_us(pretend_engine, exported, sample_images):
    onnx_path = exported(dynamic=True).onnx
    detections = Detector(pretend_engine(onnx_path, "tensorrt-rtx"), max_det=10)(sample_images[0])
    assert_same_detections(detections, Detector(onnx_path, device="cpu", max_det=10)(sample_images[0]))


def test_tensorrt_rtx_compiles_kernels_only_at_the_first_start(pretend_engine, onnx_file, libraries):
    path, counts = pretend_engine(onnx_file, "tensorrt-rtx"), []
    for corrupt in (False, False, True, False):
        if corrupt:
            next(get_cache_directory().glob("tensorrt-rtx/*/*")).write_bytes(b"corrupt" * 10)
        Detector(path)
        counts.append(libraries["tensorrt-rtx"].compilation_count)
    assert counts == [1, 1, 2, 2]


@pytest.mark.parametrize("kernel", ["letterbox", "NMS"])
def test_wrong_kernel_fails_the_startup_check(pretend_engine, onnx_file, monkeypatch, kernel):
    if kernel == "letterbox":
        monkeypatch.setattr("exporter.runtime.gpu.stream_context.PAD_VALUE", 0)
    else:
        monkeypatch.setattr("trt_plugins.launches.pack_nms_settings", lambda max_det, *_: (max_det, 0, 1))
    with pytest.raises(CheckError, match=f"the {kernel} kernel differs"):
        Detector(pretend_engine(onnx_file))
