import onnx
import pytest

from exporter.core.built_in_nms import OUTPUTS, unpack_nms_outputs
from exporter.core.letterbox import to_tensor
from exporter.errors import CheckError, InputError
from exporter.export import EngineOptions, Nms, export
from exporter.export.onnx_source import load_or_infer_manifest
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.runtime import Detector
from tests.support.checks import assert_same_detections, read_directory, run_command


@pytest.mark.parametrize("settings", [{"dynamic": True}, {"batch_size": 3, "fp16": True}])
def test_file_gives_the_default_paths_detections(weights, sample_images, tmp_path, settings):
    plain = export(weights, include=["onnx"], output_dir=tmp_path / "plain", **settings).onnx
    report = export(weights, include=["onnx"], nms=Nms(0.3, 0.5, 40), output_dir=tmp_path, **settings)
    assert [value.name for value in onnx.load(report.onnx).graph.output] == list(OUTPUTS)
    images = [sample_images[1], sample_images[1][::-1], sample_images[1][:, ::-1]]
    found = unpack_nms_outputs(*Session(report.onnx.read_bytes())({"images": to_tensor(images, (128, 128))}))
    default = Detector(plain, device="cpu", conf_thres=0.3, iou_thres=0.5, max_det=40).detect_batch(images)
    through_detector = Detector(report.onnx, device="cpu").detect_batch(images)
    for in_graph, expected, actual in zip(found, default, through_detector, strict=True):
        assert len(expected) > 3
        assert list(actual) == list(expected)
        if "fp16" not in settings:
            in_graph.xyxy.clip(0, 128, out=in_graph.xyxy)
            assert_same_detections(in_graph, expected)
    assert load_or_infer_manifest(open_onnx(report.onnx), None).nms == Nms(0.3, 0.5, 40)


def test_wrong_nms_is_not_written(weights, tmp_path, monkeypatch):
    from exporter.export import convert

    wrong = lambda graph, spec, nms, real=convert.append_nms: real(graph, spec, Nms(0.99, agnostic_nms=True))  # noqa: E731
    monkeypatch.setattr(convert, "append_nms", wrong)
    with pytest.raises(CheckError, match="NMS differs from the reference on a made-up crowd"):
        export(weights, include=["onnx"], nms=Nms(0.9), output_dir=tmp_path)
    assert read_directory(tmp_path) == {}


@pytest.mark.parametrize("overrides", [{"nms": True}, {"nms": False, "plugin": True}])
def test_tensorrt_rtx_is_refused_before_its_parser(weights, tmp_path, overrides):
    pytest.importorskip("tensorrt_rtx")
    options = EngineOptions(device="cpu", nms_plugin="plugin" in overrides)
    with pytest.raises(InputError, match="TensorRT-RTX has neither an NMS layer nor plugins"):
        export(weights, nms=overrides["nms"], include=["engine"], engine=options, output_dir=tmp_path)


def test_nms_cannot_be_added_to_an_onnx_file(onnx_file):
    with pytest.raises(InputError, match="exported with no NMS"):
        export(onnx_file, nms=True)


def test_summary_prints_the_engine_build_command(weights, tmp_path):
    result = run_command(
        "yolo-export",
        "--weights",
        weights,
        "--nms-plugin",
        "--conf-thres",
        0.4,
        "--device",
        "cpu",
        "--output-dir",
        tmp_path,
    )
    assert "Ends in NMS: confidence 0.4, IoU 0.45, at most 1000" in result.stdout
    assert "--include engine --nms-plugin" in result.stdout


@pytest.mark.parametrize(("flags", "cause"), [([], "--iou-thres needs --nms"), (["--nms"], "between 0 and 1")])
def test_wrong_thresholds_exit_2(weights, flags, cause):
    result = run_command("yolo-export", "--weights", weights, "--iou-thres", 45, *flags)
    assert (result.returncode, cause in result.stderr) == (2, True)
