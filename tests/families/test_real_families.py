"""Real checkpoints of YOLOv7 and the anchor-free families, against the original tools' outputs."""

import numpy as np
import pytest

from exporter.core.detections import Detections
from exporter.export import export
from exporter.parity.job import check_parity
from exporter.runtime import Detector
from tests.support.checks import assert_same_detections, run_onnx
from tests.support.real import export_real, load_golden_input, load_golden_predictions

TRAINED_DETECTORS = ["yolov8n", "v8n_2023_oldpaths", "v10n_cars"]
RANDOM_DETECTORS = ["v5u_random", "v9e_random", "12_gamma_random", "v7_tiny_random", "v7_e6e_aux_random"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TRAINED_DETECTORS, *RANDOM_DETECTORS])
def test_onnx_output_matches_the_original(real, tmp_path, name):
    path, expected = export_real(real, name, tmp_path, imgsz=(128, 192)), np.load(real / f"golden/families/{name}.npz")
    # YOLOv7's stored widths, up to 736 px, are themselves 3e-3 from the FP64 result.
    relative_tolerance = 1e-5 if name.startswith("v7") else 0
    np.testing.assert_allclose(run_onnx(path, load_golden_input(real)), expected["output0"], relative_tolerance, 2e-3)
    assert "whole graph" not in Detector(path).backend


def test_end2end_output_matches_the_original(real, tmp_path):
    (actual,) = run_onnx(
        export_real(real, "v10n_cars", tmp_path, imgsz=(128, 192), end2end=True), load_golden_input(real)
    )
    (expected,) = np.load(real / "golden/families/v10n_cars.npz")["output0_end2end"]
    np.testing.assert_allclose(actual[:, 4], expected[:, 4], atol=1e-6)
    for row in expected[:100]:  # low scores tie, so the order may differ
        assert np.abs(actual - row).max(axis=1).min() < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(("name", "end2end"), [*((name, False) for name in TRAINED_DETECTORS), ("v10n_cars", True)])
def test_detections_match_the_original(real, tmp_path, name, end2end, backend):
    detector = Detector(export_real(real, name, tmp_path, imgsz=640, end2end=end2end), backend=backend)
    for image, prediction in load_golden_predictions(real, name, "predictions_end2end" if end2end else "predictions"):
        rows = np.array(prediction["boxes"]).reshape(-1, 6)
        assert_same_detections(detector(image), Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)), 1, 0.002)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v10n_cars", "v7_tiny_random"])
def test_fp16_export_builds_and_passes_the_gate(real, tmp_path, name):
    weights, images = real / f"weights/families/{name}.pt", sorted((real / "coco128/images/train2017").iterdir())[:6]
    report = export(weights, imgsz=320, fp16=True, output_dir=tmp_path)
    assert report.engine or report.no_engine_because
    verdict = check_parity(weights, report.onnx, source=images)
    assert [stage.status for stage in verdict.stages[:3]] == ["passed"] * 3
