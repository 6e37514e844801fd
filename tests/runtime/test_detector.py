from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.nms import Thresholds, select_detections
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import CheckError, InputError
from exporter.export import export
from exporter.families.yolov5.head import DETECTION_SPEC
from exporter.graph.core import Graph, declare_tensor
from exporter.graph.onnx_file import open_onnx
from exporter.model.checkpoint import load_checkpoint
from exporter.runtime import Detector
from tests.support.checks import assert_same_detections, run_python

ONNX_BACKENDS = ["onnxruntime", "openvino"]


@pytest.fixture(scope="module")
def reference(weights):
    """Return an unoptimized detector: PyTorch on the whole canvas, with every row decoded."""
    checkpoint = load_checkpoint(weights)

    def detect_objects(image, size=(128, 128), **thresholds):
        detections = select_detections(
            checkpoint.predict(to_tensor([image], size))[0], DETECTION_SPEC, Thresholds(**thresholds)
        )
        return replace(detections, xyxy=Letterbox.from_sizes(image.shape[:2], size).to_source(detections.xyxy))

    return detect_objects


@pytest.fixture(scope="module")
def batch_4_onnx(weights, tmp_path_factory):
    return export(weights, batch_size=4, include=["onnx"], output_dir=tmp_path_factory.mktemp("batch_4")).onnx


def write_modified_copy(onnx_file, path, modify_graph):
    """Write a modified copy of `onnx_file` without metadata."""
    graph = Graph.from_model(onnx.load(onnx_file))
    modify_graph(graph)
    path.write_bytes(graph.serialize_model())
    return path


@pytest.mark.parametrize("backend", [*ONNX_BACKENDS, "torch"])
@pytest.mark.parametrize("thresholds", [{}, {"conf_thres": 0.001, "classes": (0, 2), "agnostic_nms": True}])
def test_backend_matches_reference(weights, onnx_file, sample_images, reference, backend, thresholds):
    detector = Detector(weights if backend == "torch" else onnx_file, backend=backend, device="cpu", **thresholds)
    results = list(detector.stream(sample_images[:2] + sample_images[4:]))
    assert sum(len(result.detections) for result in results) > 50
    for result in results:
        assert_same_detections(result.detections, reference(result.image, **thresholds))


@pytest.mark.parametrize(("backend", "runtime"), [("auto", "ONNX Runtime"), ("openvino", "OpenVINO")])
def test_checkpoint_runs_on_onnxruntime_and_openvino(weights, sample_images, reference, backend, runtime):
    detector = Detector(weights, backend=backend, device="cpu", imgsz=(90, 160))
    assert detector.backend == f"{runtime} on the CPU"
    assert detector.names == Detector(weights, backend="torch").names
    detections = detector(sample_images[0])
    assert len(detections) > 5
    assert_same_detections(detections, reference(sample_images[0], (96, 160)))


@pytest.mark.parametrize("count", [1, 5, 9])
@pytest.mark.parametrize("is_head_recognized", [True, False])
def test_fixed_batch_model_returns_one_result_per_image(
    batch_4_onnx, reference, monkeypatch, count, is_head_recognized
):
    if not is_head_recognized:
        monkeypatch.setattr("exporter.graph.onnx_file.OnnxFile.find_head", lambda *_: None)
    images = [make_synthetic_image(index, (128, 120)) for index in range(count)]
    results = list(Detector(batch_4_onnx).stream(images))
    assert [result.index for result in results] == list(range(count))
    for result, image in zip(results, images, strict=True):
        assert_same_detections(result.detections, reference(image))


def test_batched_results_equal_single_image_results(batch_4_onnx, monkeypatch):
    monkeypatch.setattr("exporter.runtime.cpu.passes.pipeline.is_batch_independent", lambda _: False)
    probe = Detector(batch_4_onnx, conf_thres=0)
    scenes = [make_synthetic_image(index, (128, 128)) for index in range(4)]
    blank, busy, busier, crowded = sorted(scenes, key=lambda image: probe(image).confidence[0])
    detector, images = (
        Detector(batch_4_onnx, conf_thres=probe(blank).confidence[0] + 0.001),
        [busy, blank, busier, crowded],
    )
    batch_results = [result.detections for result in detector.stream(images)]
    assert [len(detections) > 0 for detections in batch_results] == [True, False, True, True]
    for detections, image in zip(batch_results, images, strict=True):
        assert_same_detections(detections, detector(image))


def test_only_dynamic_model_accepts_other_imgsz(weights, onnx_file, reference, tmp_path):
    path = export(weights, dynamic=True, include=["onnx"], output_dir=tmp_path).onnx
    image = make_synthetic_image(1, (90, 160))
    assert Detector(path).imgsz == (128, 128)
    assert_same_detections(Detector(path, imgsz=(90, 160))(image), reference(image, (96, 160)))
    with pytest.raises(InputError, match="takes only 128x128"):
        Detector(onnx_file, imgsz=320)


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_float16_input_and_output_are_supported(weights, reference, tmp_path, backend):
    def use_fp16_io(graph):
        graph.inputs = [declare_tensor("images", [1, 3, 128, 128], np.float16)]
        graph.rename_last_output("rows")
        graph.add_node("Cast", "rows", to=onnx.TensorProto.FLOAT16)
        graph.rename_last_output("output0")
        graph.outputs = [declare_tensor("output0", [1, 1008, 8], np.float16)]

    fp16_path = export(weights, fp16=True, include=["onnx"], output_dir=tmp_path).onnx
    detector = Detector(write_modified_copy(fp16_path, tmp_path / "ends.onnx", use_fp16_io), backend=backend, max_det=3)
    image = make_synthetic_image(1, (128, 128))
    assert_same_detections(detector(image), reference(image, max_det=3), pixels=0.5, score=0.01)


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
@pytest.mark.parametrize("constant", ["model.0.conv.2", "model.17.cv3.conv.1", "model.24.m.1.1", "decode.0.wh.1"])
def test_nan_output_raises_check_error(onnx_file, tmp_path, backend, constant):
    def inject_nan(graph):
        graph.constants[constant] = graph.constants[constant].copy()
        graph.constants[constant].flat[0] = np.nan

    with pytest.raises(CheckError, match="NaN"):
        Detector(write_modified_copy(onnx_file, tmp_path / "nan.onnx", inject_nan), backend=backend)(
            make_synthetic_image(1, (128, 128))
        )


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_detector_is_thread_safe(onnx_file, sample_images, backend):
    detector = Detector(onnx_file, backend=backend)
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(detector, sample_images * 4))
    snapshot = [list(detections) for detections in concurrent_results]
    assert [list(detector(image)) for image in sample_images] * 4 == snapshot
    assert [list(detections) for detections in concurrent_results] == snapshot


def test_reused_frame_buffer_does_not_change_results(onnx_file):
    detector, frames = Detector(onnx_file), [make_synthetic_image(index, (128, 128)) for index in range(8)]

    def generate_frames():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for result, frame in zip(detector.stream(generate_frames()), frames, strict=True):
        assert_same_detections(result.detections, detector(frame))


def test_stream_prefetch_is_bounded(onnx_file):
    frames = iter([make_synthetic_image(0, (32, 32))] * 1000)
    next(Detector(onnx_file, threads=2).stream(frames))
    assert len(list(frames)) > 990


def test_missing_names_default_to_class_ids(onnx_file, tmp_path):
    assert Detector(write_modified_copy(onnx_file, tmp_path / "bare.onnx", lambda _: None)).names == ("0", "1", "2")


@pytest.mark.parametrize("image", [np.zeros((8, 8)), np.zeros((8, 8, 3), np.float32), np.zeros((0, 8, 3), np.uint8), 5])
def test_invalid_image_is_rejected(onnx_file, image):
    with pytest.raises(InputError, match="uint8 array"):
        Detector(onnx_file)(image)


@pytest.mark.parametrize(
    ("inputs", "output", "cause"),
    [
        ([1, 3, 640, 640], [1, 4, 8400], r"not \[batch, 4 \+ classes, cells\]"),
        ([1, 3, 224, 224], [1, 1000], "not a YOLOv5 detector"),
        ([1, 640, 640, 3], [1, 25200, 85], "its input"),
    ],
)
def test_unsupported_onnx_model_is_rejected_with_cause(tmp_path, inputs, output, cause):
    graph = Graph(17, [declare_tensor("images", inputs)], used_names={"images"})
    graph.outputs = [declare_tensor(graph.add_node("Relu", "images"), output)]
    (tmp_path / "x.onnx").write_bytes(graph.serialize_model())
    with pytest.raises(InputError, match=cause):
        open_onnx(tmp_path / "x.onnx")


def test_onnx_inference_does_not_import_torch(onnx_file, images):
    code = f"""
import sys
from exporter.runtime import Detector, run
print(run(Detector({str(onnx_file)!r}), {str(images)!r}).processed, "torch" in sys.modules)"""
    assert run_python(code).stdout == "9 False\n"
