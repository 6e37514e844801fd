"""Real checkpoints against reference outputs from upstream's code."""

import json

import numpy as np
import onnx
import pytest

from exporter.core.detections import Detections
from exporter.core.letterbox import to_tensor
from exporter.data.images import read_image
from exporter.errors import InputError
from exporter.export import export
from exporter.graph.core import Graph
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.session import Session
from exporter.parity.job import check_parity
from exporter.runtime import Detector
from tests.support.checks import assert_same_detections, run_command, run_onnx

TRAINED_CHECKPOINTS = [
    "official/yolov5n",
    "official/yolov5n-v6.0",
    "user/cornpest_4cls",
    "user/crops_6cls",
    "user/pv_5cls_autoanchor",
]
RANDOM_VARIANTS = [
    "ema_4anchors_unicode",
    "ghost",
    "leaky_relu",
    "p6",
    "transformer",
    "v3.1_bottleneckcsp",
    "v5.0_focus_spp",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TRAINED_CHECKPOINTS, *(f"variants/{name}" for name in RANDOM_VARIANTS)])
def test_onnx_output_matches_upstream(real, tmp_path, name):
    report = export(real / f"weights/{name}.pt", imgsz=(128, 192), include=["onnx"], output_dir=tmp_path)
    tensor = np.load(real / "golden/forward/input.npy") / np.float32(255)
    expected = np.load(real / f"golden/forward/{name.partition('/')[2]}.npz")["output0"]
    np.testing.assert_allclose(run_onnx(report.onnx, tensor), expected, rtol=1e-3, atol=1e-3)
    assert "whole graph" not in Detector(report.onnx).backend


@pytest.mark.parametrize("name", ["variants/seg_coco128", "user/armposes_cls"])
def test_masks_and_logits_match_upstream(real, tmp_path, name):
    report = export(real / f"weights/{name}.pt", imgsz=(128, 192), include=["onnx"], output_dir=tmp_path)
    outputs = Session(report.onnx.read_bytes())(
        {"images": np.load(real / "golden/forward/input.npy") / np.float32(255)}
    )
    golden = np.load(real / f"golden/forward/{name.partition('/')[2]}.npz")
    for actual, key in zip(outputs, sorted(golden), strict=True):
        np.testing.assert_allclose(actual, golden[key], rtol=1e-3, atol=1e-3)
    assert "whole graph" not in Detector(report.onnx).backend


@pytest.mark.parametrize("name", ["variants/seg_coco128", "user/armposes_cls"])
def test_masks_and_logits_pass_gate_in_fp32(real, tmp_path, name):
    weights, images = real / f"weights/{name}.pt", sorted((real / "coco128/images/train2017").iterdir())[:6]
    model = export(weights, include=["onnx"], output_dir=tmp_path).onnx
    verdict = check_parity(weights, model, source=images)
    assert (verdict.passed, verdict["Tensors"].status, verdict.images) == (True, "passed", 6)


def load_golden_detections(real):
    stored = json.loads((real / "golden/detections.json").read_text())
    tables = {name: np.array(rows).reshape(-1, 6) for name, rows in stored.items()}
    return {name: Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)) for name, rows in tables.items()}


@pytest.mark.slow
def test_commands_reproduce_upstream_detections(real, tmp_path):
    golden = load_golden_detections(real)
    assert (
        run_command(
            "yolo-export", "--weights", real / "weights/official/yolov5n.pt", "--output-dir", tmp_path
        ).returncode
        == 0
    )
    files = [real / "coco500/images/val" / name for name in golden]
    process = run_command("yolo-run", tmp_path / "yolov5n.onnx", "--source", *files, "--json", "-", "--nosave")
    assert sum(map(len, golden.values())) == 419
    for line, expected in zip(process.stdout.splitlines(), golden.values(), strict=True):
        detections = json.loads(line)["detections"]
        actual = Detections(
            *(np.array([detection[key] for detection in detections]) for key in ("xyxy", "confidence", "class_id"))
        )
        assert_same_detections(actual, expected, pixels=0.1, score=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "torch", "auto"])
def test_backend_reproduces_upstream_detections(real, tmp_path, backend):
    weights = real / "weights/official/yolov5n.pt"
    model = weights if backend != "openvino" else export(weights, include=["onnx"], output_dir=tmp_path).onnx
    golden = dict(list(load_golden_detections(real).items())[:20])
    for result in Detector(model, backend=backend).stream(real / "coco500/images/val" / name for name in golden):
        assert_same_detections(result.detections, golden[result.source.name], pixels=0.1, score=0.002)


@pytest.mark.slow
def test_fp16_center_error_is_small_at_1280(real, tmp_path):
    weights = real / "weights/official/yolov5n.pt"
    fp32_report = export(weights, imgsz=1280, include=["onnx"], output_dir=tmp_path / "full")
    fp16_report = export(weights, imgsz=1280, fp16=True, include=["onnx"], output_dir=tmp_path / "half")
    assert (fp16_report.manifest.fp32_layers, fp16_report.manifest.fp32_lead) == ((), 0)
    simulated_fp16 = Session(simulate_fp16(Graph.from_model(onnx.load(fp16_report.onnx))).serialize_model())
    for path in sorted((real / "coco500/images/val").iterdir())[:2]:
        tensor = to_tensor([read_image(path)], (1280, 1280))
        expected = run_onnx(fp32_report.onnx, tensor)
        for actual in (run_onnx(fp16_report.onnx, tensor), simulated_fp16({"images": tensor})[0]):
            assert 0 < np.abs(actual - expected)[..., :2].mean() < 0.05


@pytest.mark.slow
def test_rounding_sensitive_network_keeps_first_blocks_in_fp32(real, tmp_path):
    weights = real / "weights/variants/ghost.pt"
    process = run_command("yolo-export", "--weights", weights, "--fp16", "--output-dir", tmp_path)
    assert "FP16 was too inexact: model.0 to model." in process.stdout
    fp32_report = export(weights, include=["onnx"], output_dir=tmp_path)
    assert export(fp32_report.onnx).engine.exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("broken/truncated", "truncated"),
        ("forks/lite_e_coco", "Shuffle_Block.*--trust-repo"),
        ("forks/pruned_crops_6cls", "pruned_common.C3.*--trust-repo"),
        ("forks/face_plate_landmarks_2cls", "StemBlock.*--trust-repo"),
        ("user/leaf_1cls_windows_dill_c3x", "NaN"),
    ],
)
def test_unsupported_checkpoint_is_rejected_with_cause(real, tmp_path, name, cause):
    with pytest.raises(InputError, match=rf"{name}\.pt: .*{cause}"):
        export(real / f"weights/{name}.pt", include=["onnx"], output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
