"""yolo-parity on a Triton URL and on an nvinfer config."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from exporter.cli.parity import main
from exporter.core.nms import VALIDATION, Thresholds
from exporter.data.dataset import load_dataset
from exporter.data.images import read_image
from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.evaluation.matching import compute_class_iou, match_greedily
from exporter.evaluation.metrics import compute_accuracy, match_detections
from exporter.graph.session import Session
from exporter.parity.job import check_parity
from exporter.serving.nvinfer import read_config
from tests.support.checks import read_directory

EXPECTED_STATUSES = ["passed", "not run", "not run", "not run", "passed", "passed"]


@pytest.fixture
def config_path(export_directory, tmp_path):
    return shutil.copytree(export_directory / "demo-deepstream", tmp_path / "copy") / "config_infer_primary.txt"


def test_correct_deployment_passes_and_reports_omit_password(server, shapes):
    url = server.get_url("http", "chain").replace("//", "//me:hunter2@")
    result = CliRunner().invoke(
        main, [f"--weights={WEIGHTS}", f"--model={url}", f"--data={shapes}", "--output-dir=out"]
    )
    assert result.exit_code == 0, result.output
    report = json.loads(Path("out/parity.json").read_text())
    assert [stage["status"] for stage in report["stages"]] == EXPECTED_STATUSES and report["model"] == server.get_url(
        "http", "chain"
    )
    assert ": 0 lost (limit" in report["stages"][4]["summary"] and report["images"] == 24
    assert not any(b"hunter2" in data for data in [result.output.encode(), *read_directory(Path("out")).values()])


def test_wrong_weights_fail_detections_stage(server, scenes):
    verdict = check_parity(WEIGHTS, server.get_url("grpc", "faulty"), source=[*scenes[:12], scenes[39]])
    assert verdict.culprit == "Detections" and "max_pixels" in verdict.failures[0]


def test_different_checkpoint_fails_contract_stage(server, weights, scenes):
    verdict = check_parity(weights, server.get_url("grpc", "demo"), source=scenes[0])
    assert verdict.culprit == "Contract"
    assert "Class 0 is 'disc'" in verdict["Contract"].findings[0] and "demo.pt" in verdict["Contract"].findings[-1]


def test_images_without_detections_raise_input_error(server, tmp_path):
    cv2.imwrite(str(tmp_path / "blank.png"), np.full((160, 160, 3), 114, np.uint8))
    with pytest.raises(InputError, match="nothing was compared"):
        check_parity(WEIGHTS, server.get_url("grpc", "demo"), source=tmp_path)


def measure_deepstream_cost(path, detector, data):
    """Compare the simulated nvinfer with `detector`, without the gate. Return the values of its cost tables."""
    config = read_config(path)
    session, validation_detector = Session(config.onnx_path.read_bytes()), detector.copy_with_thresholds(VALIDATION)
    iou_errors, score_errors, simulated_matches, local_matches = [], [], [], []
    for sample in load_dataset(data, "val", names=detector.names).samples:
        image = read_image(sample.image)
        actual, validation_detections = config.frame_transform.detect_objects(
            lambda tensor: session({"images": tensor[None]})[0][0], detector.imgsz, image, [Thresholds(), VALIDATION]
        )
        expected = detector(image)
        iou = compute_class_iou(expected.xyxy, expected.class_id, actual.xyxy, actual.class_id)
        for expected_index, actual_index in zip(*match_greedily(iou), strict=True):
            iou_errors.append(1 - iou[expected_index, actual_index])
            score_errors.append(abs(expected.confidence[expected_index] - actual.confidence[actual_index]))
        simulated_matches.append(match_detections(sample, image.shape[:2], validation_detections))
        local_matches.append(match_detections(sample, image.shape[:2], validation_detector(image)))
    map_drop = compute_accuracy(local_matches).map50_95 - compute_accuracy(simulated_matches).map50_95
    return {
        "mean IoU error": np.mean(iou_errors),
        "mean score error": np.mean(score_errors),
        "drop in mAP50-95": map_drop,
    }


def test_deepstream_config_passes_and_reported_cost_matches_measurement(config_path, shapes, local_detector):
    verdict = check_parity(WEIGHTS, config_path, data=shapes)
    assert [stage.status for stage in verdict.stages] == EXPECTED_STATUSES
    checks = {check.name: check.value for check in verdict["Detections"].checks}
    assert checks == pytest.approx(dict.fromkeys(checks, 0), abs=1e-5)
    cost = dict([*verdict["Detections"].tables[0].rows, *verdict["mAP"].tables[0].rows])
    expected_cost = measure_deepstream_cost(config_path, local_detector, shapes)
    assert {name: cost[name] for name in expected_cost} == pytest.approx(expected_cost, rel=0.01)
    # Both sides of the gate share the simulation, so a fault in the simulation shows only in the size of the cost.
    assert expected_cost == pytest.approx(
        {"mean IoU error": 0.052, "mean score error": 0.027, "drop in mAP50-95": 0.022}, abs=0.005
    )
    assert "DeepStream's cost" in verdict["mAP"].findings[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("maintain-aspect-ratio=1", ""),
        ("symmetric-padding=1", ""),
        ("scaling-filter=1", ""),
        ("model-color-format=0", "model-color-format=1"),
        ("net-scale-factor=0.0039", "net-scale-factor=0.0078"),
    ],
)
def test_wrong_nvinfer_key_fails_detections_stage(config_path, scenes, old, new):
    config_path.write_text(config_path.read_text().replace(old, new))
    assert check_parity(WEIGHTS, config_path, source=scenes[:16]).culprit == "Detections"


def test_wrong_labels_file_is_rejected(config_path, scenes):
    config_path.with_name("labels.txt").write_text("box\ndisc\ntriangle\n")
    assert check_parity(WEIGHTS, config_path, source=scenes[0]).culprit == "Contract"
    config_path.with_name("labels.txt").write_text("disc\n\ntriangle\n")
    with pytest.raises(InputError, match="there are 2 labels"):
        check_parity(WEIGHTS, config_path, source=scenes[0])
