import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from calib import search
from exporter.core.boxes import compute_iou
from exporter.core.letterbox import to_tensor
from exporter.data.images import read_image
from exporter.demo import WEIGHTS
from exporter.errors import CheckError, InputError
from exporter.export import Int8, export
from exporter.export.int8 import calibrate
from exporter.export.int8.options import split_samples
from exporter.graph.core import get_attributes
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.parity.job import check_parity
from exporter.parity.verdict import DETECTIONS, MAP
from exporter.runtime import Detector
from exporter.system.cache import get_cache_directory
from tests.support.checks import run_command, run_onnx, run_python
from tests.support.qdq import Audit

CACHED = "The calibration came from the cache"


@pytest.fixture(scope="module")
def calib(shapes):
    return shapes.parent / "images/train"


@pytest.fixture(scope="module")
def exported(calib, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return export(WEIGHTS, int8=Int8(calib=calib), include=["onnx"], output_dir=tmp_path_factory.mktemp("int8"))


def plain_session(path):
    """With every optimisation on, as users' programs and Triton have it."""
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def quick(calib, weights=WEIGHTS, imgsz=96, **options):
    return export(weights, imgsz=imgsz, int8=Int8(calib=calib, **options), include=["onnx"], output_dir="out")


def test_graph_keeps_tensorrts_rules(exported):
    audit, record = Audit(onnx.load(exported.onnx)), exported.manifest.quantisation
    constants, convolutions = audit.graph.constants, audit.nodes("Conv")
    for node in audit.nodes("QuantizeLinear", "DequantizeLinear"):
        scale, zero = (constants[name] for name in node.input[1:])
        assert (scale.dtype, zero.dtype, zero.any()) == (np.float16, np.int8, False)
        weights = constants.get(node.input[0])
        assert scale.shape == (() if weights is None else weights.shape[:1])
        assert get_attributes(node) == ({} if weights is None else {"axis": 0})
    int8 = {node.name for node in convolutions if audit.is_int8(node)}
    assert int8 == {name for layer in record.layers if layer.int8 for name in layer.names}
    assert record.int8_share >= 0.8
    assert not int8 & {node.name for node in convolutions[-3:]}
    assert all(constants[node.input[1]].dtype == np.float16 for node in convolutions if node.name not in int8)
    assert all(audit.get_producers[node.input[0]].op_type != "Conv" for node in audit.quantisers)
    assert {constants[name].dtype.name for name in constants if name.startswith("decode")} == {"float32", "int64"}
    assert audit.mismatches() == []
    assert len(audit.conversions()) <= 3 + 2 * sum(not layer.int8 for layer in record.layers)


def test_int8_adds_no_operator_but_its_pairs(exported, tmp_path):
    half = export(WEIGHTS, fp16=True, include=["onnx"], output_dir=tmp_path).onnx
    ours, plain = ([node.op_type for node in onnx.load(path).graph.node] for path in (exported.onnx, half))
    assert [kind for kind in ours if "uantizeLinear" not in kind] == plain


def test_fully_quantized_graph_converts_only_the_image_and_head_inputs(calib, monkeypatch):
    monkeypatch.setattr(search, "_NEGLIGIBLE_ERROR", np.inf)
    audit = Audit(onnx.load(quick(calib, max_lost=1).onnx))
    assert audit.conversions() == ["images.fp16", "model.17.cv3.act", "model.20.cv3.act"]
    assert audit.mismatches() == []
    (shared,) = (node for node in audit.quantisers if node.input[0] == "model.4.cv3.act")
    audit.graph.constants[shared.input[1]] = np.float16(9)
    assert audit.mismatches() == ["model.4.cv3.act"]


def test_plain_onnx_runtime_session_runs_it_right(exported, calib):
    tensor = to_tensor([read_image(min(calib.iterdir()))], exported.manifest.imgsz)
    (rows,) = plain_session(exported.onnx).run(None, {"images": tensor})
    assert np.abs(rows - run_onnx(exported.onnx, tensor))[..., 4].mean() < 1e-3


def test_it_can_be_served(exported):
    pytest.importorskip("tritonclient")
    bundles = export(exported.onnx, include=["triton", "deepstream"], output_dir="out").bundles
    assert all(plain_session(path) for bundle in bundles for path in bundle.directory.rglob("*.onnx"))
    assert len(bundles) == 2


def test_gate_passes_it_and_fails_it_with_lowered_scores(exported, shapes, tmp_path):
    verdict = check_parity(WEIGHTS, exported.onnx, data=shapes)
    assert ([stage.status for stage in verdict.stages[:5]], verdict.precision) == (["passed"] * 5, "int8")
    (drop,) = verdict[MAP].checks  # INT8 costs the demo model about as much mAP as the limit
    assert verdict.status == ("passed" if drop.value <= drop.limit else "inconclusive")
    model = onnx.load(exported.onnx)
    for tensor in model.graph.initializer:
        if tensor.name.startswith("model.24.m") and len(tensor.dims) == 1:
            bias = onnx.numpy_helper.to_array(tensor).reshape(3, -1).copy()
            bias[:, 4] -= 1.5
            tensor.CopyFrom(onnx.numpy_helper.from_array(bias.ravel(), tensor.name))
    onnx.save(model, tmp_path / "low.onnx")
    assert check_parity(WEIGHTS, tmp_path / "low.onnx", data=shapes)[DETECTIONS].status == "failed"


@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_each_runtime_matches_fp32_detections(exported, demo_onnx, shapes, backend):
    """On a CPU without VNNI, signed activations make OpenVINO's sums saturate."""
    ours, exact = Detector(exported.onnx, backend=backend, device="cpu"), Detector(demo_onnx, conf_thres=0.6)
    assert ours.backend == ("OpenVINO" if backend == "auto" else "ONNX Runtime") + " on the CPU"
    gaps = []
    for image in sorted((shapes.parent / "images/val").iterdir()):
        actual = ours(image)
        for box, confidence, class_id in exact(image):
            same = (actual.class_id == class_id) & (compute_iou(np.float32([box]), actual.xyxy)[0] > 0.7)
            assert same.any()
            gaps.append(abs(actual.confidence[same][0] - confidence))
    assert len(gaps) > 30
    assert np.mean(gaps) < 0.02


def test_without_openvino_the_run_says_how_to_get_it(exported):
    hidden = "import sys; sys.modules['openvino'] = None; from exporter.runtime import Detector"
    result = run_python(f"{hidden}; print(Detector({str(exported.onnx)!r}, device='cpu').backend)")
    assert (result.stdout.strip(), "pip install openvino" in result.stderr) == ("ONNX Runtime on the CPU", True)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--dynamic", "--batch-size", 2, "--qat-steps", 2]])
def test_command_builds_an_engine_and_the_file_builds_one_again(shapes, flags):
    pytest.importorskip("tensorrt_rtx")
    given = ["--int8", "--data", shapes, "--include", "engine", "--output-dir", "out", *flags]
    result = run_command("yolo-export", "--weights", WEIGHTS, *given)
    assert (result.returncode, result.stderr) == (0, "")
    assert all(words in result.stdout for words in ("(INT8, ", "held-out images, simulated", "mAP50-95 there is"))
    assert ("fine-tuned for 2 steps" in result.stdout) == bool(flags)
    assert export("out/demo.onnx", output_dir="again").engine.stat().st_size > 100_000


def test_calibration_sees_the_runners_tensor_byte_for_byte_and_no_held_out_image(calib, monkeypatch):
    seen = []
    monkeypatch.setattr(calibrate, "generate_recipes", lambda structure, images, *rest: seen.extend(images) or iter(()))
    with pytest.raises(CheckError):
        quick(calib)
    calibrating, held_out = split_samples(
        Int8(calib=calib).load_samples((), load_checkpoint(WEIGHTS).head)[0], (96, 96)
    )
    assert sorted(item.image for item in calibrating + held_out) == sorted(calib.iterdir())
    expected = [to_tensor([read_image(item.image)], (96, 96)).tobytes() for item in calibrating]
    assert [tensor.contiguous().numpy().tobytes() for tensor in seen] == expected


@pytest.mark.slow
def test_cache_is_keyed_by_weights_images_and_size(calib, tmp_path):
    images, weights = shutil.copytree(calib, tmp_path / "images"), Path(shutil.copy(WEIGHTS, tmp_path))

    def run(**options):
        report = quick(images, weights, max_lost=1, **options)
        return CACHED in report.notes, report.onnx.read_bytes()

    first = run()[1]
    assert run() == (True, first)
    (stored,) = get_cache_directory().glob("int8/*/*.recipe")
    stored.write_bytes(stored.read_bytes()[:-9] + b"123456789")
    assert run() == (False, first)
    assert not run(imgsz=64)[0]
    image = min(images.iterdir())
    cv2.imwrite(str(image), read_image(image)[::-1])
    assert not run()[0]
    checkpoint = load_checkpoint(weights)
    next(checkpoint.network.parameters()).data.view(-1)[0] += 0.1
    weights.write_bytes(serialize_checkpoint(checkpoint))
    assert not run()[0]


@pytest.mark.slow
def test_missed_budget_returns_more_layers_to_fp16(calib, monkeypatch):
    judge, verdicts = calibrate.AccuracyBudget.evaluate_model, iter(["too many are lost", ""])
    monkeypatch.setattr(calibrate.AccuracyBudget, "evaluate_model", lambda *given: (judge(*given)[0], next(verdicts)))
    assert 0.7 <= quick(calib).manifest.quantisation.int8_share < 0.8


@pytest.mark.slow
def test_unreachable_budget_is_refused_and_nothing_is_written(weights, calib):
    flags = ["--int8", "--calib", calib, "--max-lost", 0, "--include", "onnx", "--output-dir", "out"]
    result = run_command("yolo-export", "--weights", weights, *flags)
    assert (result.returncode, Path("out").exists()) == (1, False)
    assert re.search(r"with only 5\d% of the multiply-adds in INT8, \d+ of \d+ .* use --fp16", result.stderr)


def test_bad_calibration_images_are_named(calib, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    with pytest.raises(InputError, match="holds no images"):
        quick(directory)
    cv2.imwrite(str(directory / "0.png"), np.full((50, 50, 3), 114, np.uint8))
    with pytest.raises(InputError, match=r"at least 16 images.*There are 1"):
        quick(directory)
    for index in range(1, 16):
        shutil.copy(directory / "0.png", directory / f"{index}.png")
    with pytest.raises(InputError, match=r"finds nothing above 0\.25 in 4 held-out images"):
        quick(directory)
    (directory / "3.png").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"3\.png"):
        quick(directory)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--int8", "give --calib or --data"),
        ("--calib x", "--calib needs --int8"),
        ("--int8 --calib x --opset 17", "opset 19 or later"),
        ("--int8 --calib x --max-lost 7", "from 0 to 1"),
        ("--int8 --calib x --max-map-drop 1", "needs labels"),
    ],
)
def test_invalid_flags_are_refused(flags, message):
    result = run_command("yolo-export", "--weights", WEIGHTS, "--output-dir", "out", *flags.split())
    assert (result.returncode, message in result.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "points"), [("official/yolov5n", "coco500", 0.3), ("user/crops_6cls", "crops", 0.5)]
)
def test_real_models_keep_their_accuracy(real, name, data, points):
    weights, data = real / f"weights/{name}.pt", real / data / "data.yaml"
    options = Int8(calib=real / "coco128/images/train2017") if "coco" in data.parent.name else Int8(data=data)
    report = export(weights, int8=options, output_dir="out")
    verdict = check_parity(weights, report.onnx, data=data)
    (*_, exact), (*_, ours) = verdict[MAP].tables[0].rows
    record = report.manifest.quantisation
    assert verdict.headline == "PASSED"
    if options.data:  # rounding decides which attempt meets the mAP budget: 89% in INT8 on two threads, 70% on one
        assert 100 * (record.held_out.map_fp32 - record.held_out.map_int8) <= 0.5
    else:
        assert record.int8_share >= 0.8
    assert 100 * (exact - ours) <= points


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("variants/ghost", "variants/leaky_relu", "variants/p6", "variants/transformer", "variants/seg_coco128"),
        *("variants/v3.1_bottleneckcsp", "variants/v5.0_focus_spp", "variants/ema_4anchors_unicode"),
        "user/armposes_cls",
    ],
)
def test_every_kind_of_network_builds(real, name):
    """Random weights do not survive INT8, so there is no budget."""
    pytest.importorskip("tensorrt_rtx")
    images = sorted((real / "coco128/images/train2017").iterdir())[:16]
    options = Int8(calib=images, max_lost=1)
    report = export(real / f"weights/{name}.pt", imgsz=128, int8=options, include=["engine"], output_dir="out")
    assert Audit(onnx.load(report.onnx)).mismatches() == []
    assert report.engine.stat().st_size > 100_000
    assert plain_session(report.onnx)
