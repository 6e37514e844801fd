"""What holds for every network stage. `simulated` exercises our control flow; only the others run on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from exporter.core.synthetic_images import make_synthetic_image
from exporter.engine.builders import NoBuilderError, choose_builder
from exporter.errors import InputError
from exporter.export import EngineOptions
from exporter.runtime import Detector, benchmark
from tests.support.checks import assert_same_detections

LIMITS = {"conf_thres": 0.35, "max_det": 10}


def need_builder(nms=False, **options):
    try:
        choose_builder(EngineOptions(**options), nms)
    except NoBuilderError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["simulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "engine"))])
def load(request, exported, weights, caplog):
    """Makes a Detector whose batches hold 4 images."""
    if request.param == "simulated":
        write = request.getfixturevalue("pretend_engine")
    else:
        request.getfixturevalue("gpu")
    if request.param == "engine":
        need_builder()

    def make(dynamic=True, **settings):
        shape = {"dynamic": True} if dynamic else {"batch_size": 4}
        if request.param == "simulated":
            model = write(exported(**shape).onnx)
        else:
            model = weights if request.param == "torch" else exported("engine", **shape).engine
        return Detector(model, **{"device": "0", "batch_size": 4} | LIMITS | settings)

    make.kind = request.param
    yield make
    assert "without a CUDA graph" not in "".join(record.message for record in caplog.get_records("call"))


@pytest.fixture(scope="module")
def expected(onnx_file, sample_images):
    detections = Detector(onnx_file, device="cpu", **LIMITS).detect_batch(sample_images)
    assert sum(map(len, detections)) > 20
    return detections


def assert_all_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_detections(one, other)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_whole_and_partial_batches_of_mixed_sizes_give_the_cpus_detections(load, sample_images, expected, dynamic):
    detector = load(dynamic)
    for count in (1, 5, 9):
        results = list(detector.stream(sample_images[:count]))
        assert [result.index for result in results] == list(range(count))
        assert_all_same([result.detections for result in results], expected[:count])


def test_replayed_graph_sees_each_new_frame_and_changes_no_earlier_result(load, sample_images, expected):
    detector, order = load(), [0, 1, 4, 8, 5, 7, 0, 5]
    assert_all_same([detector(sample_images[index]) for index in order], [expected[index] for index in order])


@pytest.mark.gpu
@pytest.mark.parametrize("batch_size", [1, 3])
def test_smaller_frames_still_run_after_the_staging_memory_grows(gpu, weights, batch_size):
    detector, on_cpu = (
        Detector(weights, device=device, batch_size=size, **LIMITS) for device, size in (("0", batch_size), ("cpu", 1))
    )
    images = [make_synthetic_image(side, (side, side)) for side in (70, 100, 140, 200, 290, 410, 600, 850, 1200)]
    for previous, image in pairwise(images):
        for frame in (previous, previous, image, previous):
            assert_same_detections(detector(frame), on_cpu(frame))


def test_four_threads_get_the_serial_results(load, sample_images, expected):
    with ThreadPoolExecutor(4) as pool:
        assert_all_same(list(pool.map(load(), sample_images * 2)), expected * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"imgsz": (64, 96)}, {"classes": [0, 2], "iou_thres": 0.1}, {"agnostic_nms": True}, {"conf_thres": 1}]
)
def test_settings_match_the_cpu_backend(load, weights, sample_images, settings):
    image = sample_images[5][::-1, :, ::-1]
    assert_same_detections(load(**settings)(image), Detector(weights, device="cpu", **LIMITS | settings)(image))


@pytest.fixture
def on_gpu(load, request, monkeypatch):
    """Turns an array into a frame on the GPU, laid out in planes. Assigning to `frame[:]` overwrites it."""
    if load.kind != "simulated":
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("torch cannot use CUDA")
        return lambda array: torch.from_numpy(array.transpose(2, 0, 1).copy()).cuda().permute(1, 2, 0)
    utils = pytest.importorskip("cuda.core.utils")
    driver, real = request.getfixturevalue("driver"), utils.StridedMemoryView

    class Frame:
        def __init__(self, array):
            planes = array.transpose(2, 0, 1).copy()
            driver.allocations[planes.ctypes.data] = planes.nbytes
            self.array = planes.transpose(1, 2, 0)

        def __dlpack_device__(self):
            return 2, 0

        def __setitem__(self, where, other):
            self.array[where] = other.array

    def from_dlpack(frame, stream_ptr):
        view = real.from_dlpack(frame.array, stream_ptr=-1)
        return SimpleNamespace(device_id=0, **{key: getattr(view, key) for key in ("ptr", "shape", "strides", "dtype")})

    monkeypatch.setattr(utils, "StridedMemoryView", SimpleNamespace(from_dlpack=from_dlpack))
    return Frame


def test_gpu_frames_mix_with_others_and_may_be_overwritten_at_once(load, on_gpu, sample_images):
    detector, frames = load(), [np.roll(sample_images[0], 20 * step, axis=1) for step in range(5)]
    surface = on_gpu(frames[0])

    def decoder():
        for frame in frames:
            surface[:] = on_gpu(frame)
            yield surface
        yield sample_images[1]

    results = list(detector.stream(decoder()))
    assert results[0].image is surface
    assert_all_same([result.detections for result in results], detector.detect_batch([*frames, sample_images[1]]))


def test_unusable_gpu_frame_is_refused(load, on_gpu, sample_images, onnx_file):
    with pytest.raises(InputError, match=r"uint8 array .* not float32"):
        load()(on_gpu(sample_images[0].astype(np.float32)))
    with pytest.raises(InputError, match="needs an engine or a checkpoint"):
        Detector(onnx_file, device="cpu")(on_gpu(sample_images[0]))


def test_benchmark_times_every_stage(load, sample_images):
    report = benchmark(load(batch_size=1, imgsz=32), sample_images[:1], seconds=0)
    assert list(report.stages) == ["pack", "upload", "letterbox", "network", "NMS", "download", "whole"]
    assert all(0 < timing.p50 <= timing.p99 for timing in report.stages.values())


@pytest.mark.gpu
@pytest.mark.parametrize("plugin", [False, True], ids=["layer", "plugin"])
def test_engine_that_ends_in_nms_gives_the_cpus_detections(gpu, exported, sample_images, expected, plugin):
    need_builder(nms=True, nms_plugin=plugin)
    report = exported("engine", dynamic=True, nms=True, nms_plugin=plugin)
    assert_all_same(Detector(report.engine, batch_size=4, **LIMITS).detect_batch(sample_images), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("fp16", [False, True])
def test_export_runs_its_engine_and_names_its_layers(gpu, exported, fp16):
    need_builder()
    engine = exported("engine", dynamic=True, **{"fp16": True} if fp16 else {}).manifest.engine
    assert engine.executed
    assert ("FP16" in engine.layers) == fp16


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["official/yolov5n", "families/yolov8n", "families/v10n_cars"])
def test_real_checkpoint_gives_the_cpus_detections(gpu, real, name):
    weights, files = real / f"weights/{name}.pt", sorted((real / "coco128").rglob("*.jpg"))[:16]
    on_cpu = Detector(weights, device="cpu").detect_batch(files)
    assert_all_same(Detector(weights, device="0", batch_size=8).detect_batch(files), on_cpu)
