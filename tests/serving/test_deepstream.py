"""DeepStream is not run. Its model runs on ONNX Runtime, and nvinfer is simulated."""

import configparser
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from msgspec import structs

from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox, to_tensor
from exporter.core.manifest import Profile
from exporter.core.nms import Thresholds
from exporter.core.progress import ignore_progress
from exporter.data.images import read_image
from exporter.engine.build import build_engine
from exporter.engine.builders import choose_builder
from exporter.errors import CheckError, InputError
from exporter.export import EngineOptions, Nms, export
from exporter.graph.core import get_dims
from exporter.graph.onnx_file import open_onnx
from exporter.runtime import Detector
from exporter.serving import deepstream
from exporter.serving.bundle_source import BundleSource
from exporter.serving.nvinfer import RECOMMENDED_TRANSFORM, FrameTransform, read_config
from tests.support.checkpoints import save_checkpoint, to_upstream
from tests.support.checks import assert_same_detections, run_onnx

CONFIG = "demo-deepstream/config_infer_primary.txt"


def apply_reference_nms(candidates, letterbox):
    selected_rows = []
    for row in sorted(candidates[candidates[:, 4] > 0.25], key=lambda row: -row[4]):
        for other in selected_rows:
            intersection = (np.minimum(row[2:4], other[2:4]) - np.maximum(row[:2], other[:2])).clip(0).prod()
            union = (row[2:4] - row[:2]).prod() + (other[2:4] - other[:2]).prod() - intersection
            if other[5] == row[5] and intersection / union > 0.45:
                break
        else:
            selected_rows.append(row)
    rows = np.array(selected_rows).reshape(-1, 6)
    return Detections(letterbox.to_source(rows[:, :4]), rows[:, 4], rows[:, 5].astype(int))


@pytest.mark.parametrize("source", ["demo", "yolov5n"])
def test_model_output_matches_detector(request, export_directory, scenes, tmp_path, source):
    directory, files = export_directory, scenes
    if source == "yolov5n":
        real, directory = request.getfixturevalue("real"), tmp_path
        export(real / "weights/official/yolov5n.pt", include=["deepstream"], output_dir=directory)
        files = sorted((real / "coco500/images/val").iterdir())[:5]
    model = read_config(directory / f"{source}-deepstream/config_infer_primary.txt").onnx_path
    detector, images = Detector(directory / f"{source}.onnx", device="cpu"), list(map(read_image, files))
    (output,) = onnx.load(model).graph.output
    batch = run_onnx(model, to_tensor(images, detector.imgsz))
    assert batch.dtype == np.float32 and get_dims(output) == [None, batch.shape[1], 6]
    expected = detector.detect_batch(images)
    for candidates, image, expected_detections in zip(batch, images, expected, strict=True):
        assert_same_detections(
            apply_reference_nms(candidates, Letterbox.from_sizes(image.shape[:2], detector.imgsz)), expected_detections
        )
    assert sum(map(len, expected)) > len(images)


def test_generated_config_has_expected_keys(export_directory):
    parser = configparser.ConfigParser()
    parser.read(export_directory / CONFIG)
    keys = dict(parser["property"])
    name = keys.pop("onnx-file")
    assert float(keys.pop("net-scale-factor")) == 1 / 255
    assert keys == {
        **dict.fromkeys(["gpu-id", "network-type", "network-mode", "model-color-format"], "0"),
        **dict.fromkeys(["gie-unique-id", "process-mode", "batch-size", "strongly-typed", "scaling-filter"], "1"),
        **dict.fromkeys(["maintain-aspect-ratio", "symmetric-padding", "crop-objects-to-roi-boundary"], "1"),
        "model-engine-file": f"{name}_b1_gpu0_fp32.engine",
        "custom-lib-path": "libnvdsinfer_custom_impl_Yolo.so",
        "parse-bbox-func-name": "NvDsInferParseYolo",
        "labelfile-path": "labels.txt",
        "num-detected-classes": "3",
        "cluster-mode": "2",
    }
    assert read_config(export_directory / CONFIG).nms == Nms()
    assert (export_directory / CONFIG).with_name("labels.txt").read_bytes() == b"disc\nbox\ntriangle\n"


def test_reexport_changes_engine_name_and_labels_keep_class_ids(model, tmp_path):
    weights, configs = save_checkpoint(tmp_path / "a;b #1.pt", to_upstream(model, ["x;y", " ", "two\r\nlines"])), []
    for settings in ({}, {"fp16": True, "dynamic": True, "batch_size": 4, "nms": Nms(conf_thres=0.4)}):
        (bundle,) = export(weights, include=["deepstream"], **settings).bundles
        configs.append(read_config(bundle.directory / deepstream.CONFIG))
    first, second = configs
    assert first.onnx_path != second.onnx_path and (first.nms.conf_thres, second.nms.conf_thres) == (0.25, 0.4)
    assert f"{second.onnx_path.name}_b4_gpu0_fp32.engine\nbatch-size=4\n" in bundle.contents[deepstream.CONFIG].decode()
    assert get_dims(onnx.load(second.onnx_path).graph.input[0]) == [None, 3, 128, 128]
    assert second.labels == ("x,y", "1", "two  lines") and "some names differ" in bundle.notes[-1]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_strongly_typed_config_sets_no_precision_flag(export_directory, tmp_path, precision):
    manifest = replace(open_onnx(export_directory / "demo.onnx").manifest, precision=precision)
    source = BundleSource(tmp_path / "demo", (export_directory / "demo.onnx").read_bytes(), manifest, None)
    text = deepstream.make_deepstream_bundle(source, 2).contents[deepstream.CONFIG].decode()
    parser = configparser.ConfigParser()
    parser.read_string(text)
    keys = parser["property"]
    assert (keys["network-mode"], keys["strongly-typed"]) == ("0", "1")
    assert keys["model-engine-file"] == f"{keys['onnx-file']}_b2_gpu0_fp32.engine"
    assert ("set network-mode to 2" in text) == (precision != "fp32")


@pytest.mark.parametrize("keys", ["network-mode=2\nstrongly-typed=1", "network-mode=2"])
def test_fp16_mode_config_parses_like_generated_config(export_directory, tmp_path, keys):
    path = shutil.copytree((export_directory / CONFIG).parent, tmp_path / "copy") / deepstream.CONFIG
    expected = read_config(path)
    before, after = path.read_text().split("network-mode=0\nstrongly-typed=1")
    path.write_text(before.replace("_fp32.engine", "_fp16.engine") + keys + after)
    assert read_config(path) == expected


def test_tensorrt_rtx_builds_model(export_directory):
    pytest.importorskip("tensorrt_rtx")
    options, profile = EngineOptions(device="cpu"), Profile((1, 160, 160), (4, 160, 160), (4, 160, 160))
    model = read_config(export_directory / CONFIG).onnx_path.read_bytes()
    assert build_engine(model, "", "images", profile, choose_builder(options), options, ignore_progress, None)[0]


def test_agnostic_nms_or_wrong_graph_writes_nothing(weights, export_directory, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="without --agnostic-nms"):
        export(weights, include=["deepstream"], nms=Nms(agnostic_nms=True), output_dir=tmp_path)
    monkeypatch.setattr(deepstream, "Nms", lambda conf_thres=0: Nms(conf_thres=0.5))
    with pytest.raises(CheckError, match="Nothing was written"):
        export(export_directory / "demo.onnx", include=["deepstream"], output_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_detector_rejects_deepstream_model(export_directory):
    with pytest.raises(InputError, match="for DeepStream's parser"):
        Detector(read_config(export_directory / CONFIG).onnx_path)


def test_simulation_pads_and_clips_wide_frame():
    """A 201x100 frame is cropped to an even width and fills rows 25 to 75 of the input."""
    frame, input_tensors = np.full((100, 201, 3), (255, 0, 51), np.uint8), []
    above, below, subpixel = [10, 20, 30, 40, 0.9, 1], [50, 60, 110, 80, 0.8, 0], [5, 50, 5.5, 60, 0.7, 0]

    def detect_boxes(transform):
        def run_network(tensor):
            input_tensors.append(tensor)
            return np.array([above, below, subpixel], np.float32)

        return transform.detect_objects(run_network, (100, 100), frame, [Thresholds()])[0].xyxy.tolist()

    assert detect_boxes(RECOMMENDED_TRANSFORM) == [[20, 0, 60, 40], [100, 70, 200, 100]]
    assert detect_boxes(structs.replace(RECOMMENDED_TRANSFORM, crop_objects_to_roi_boundary=0)) == [[20, 0, 60, 40]]
    assert detect_boxes(FrameTransform()) == [[20, 20, 60, 40], [100, 60, 200, 80]]
    padded, _, stretched = input_tensors
    assert not padded[:, :25].any() and not padded[:, 75:].any()
    assert np.allclose(padded[:, 25:75].T, [0.2, 0, 1]) and (stretched.T == [51, 0, 255]).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpu-id=0", "offsets=1;2;3", "unknown field `offsets`"),
        ("cluster-mode=2", "cluster-mode=1", "cluster-mode"),
        ("topk=1000", "[class-attrs-1]", r"\[class-attrs-1\] cannot be simulated"),
        ("[property]", "", "not an nvinfer config"),
        ("labels.txt", "gone.txt", "gone.txt: No such file"),
    ],
)
def test_unsupported_config_is_rejected(export_directory, tmp_path, old, new, message):
    config = shutil.copytree((export_directory / CONFIG).parent, tmp_path / "copy") / deepstream.CONFIG
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_config(config)
