"""Incorrect models that must not pass, and correct models that must not fail."""

import json
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from exporter.cli.parity import main
from exporter.core.detections import Detections
from exporter.core.letterbox import Letterbox
from exporter.core.nms import Thresholds
from exporter.data.labels import Sample
from exporter.demo import WEIGHTS
from exporter.errors import CheckError
from exporter.evaluation.known_answer import make_probe_input
from exporter.evaluation.metrics import HIT, MISS, Matches
from exporter.evaluation.sanity_checks import find_output_mismatch
from exporter.evaluation.tolerances import DEFAULT_TOLERANCES
from exporter.export import export
from exporter.export.onnx_source import load_or_infer_manifest
from exporter.families.yolov5.round_trip_stage import check_round_trip
from exporter.graph.onnx_file import open_onnx
from exporter.graph.session import Session
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.parity.case import Case
from exporter.parity.image_result import ImageResult
from exporter.parity.job import check_parity
from exporter.parity.model_under_test import open_onnx_model
from exporter.parity.reports.machine_readable import to_json, to_junit
from exporter.parity.stages.accuracy import check_accuracy
from exporter.parity.stages.detections import DetectionAccumulator
from exporter.parity.verdict import CONTRACT, TENSORS, Verdict
from exporter.tasks.classify import gate as classifier
from tests.parity.test_mutations import change_constants, save_mutated_model
from tests.parity.test_stages import make_case
from tests.support.checks import run_onnx

OBJECTNESS_BIASES, FIRST_CLASS_BIASES = slice(4, None, 8), slice(5, None, 8)


def save_shifted_checkpoint(path, shift, biases=OBJECTNESS_BIASES):
    checkpoint = load_checkpoint(WEIGHTS)
    for conv in checkpoint.network.model[-1].m:
        conv.bias.data[biases] += shift
    path.write_bytes(serialize_checkpoint(checkpoint))
    return path


def lower_biases(model, biases, levels, directory):
    def subtract(values):
        values = values.copy()
        values[biases] -= 6
        return values

    return save_mutated_model(
        model, change_constants(*(f"model.24.m.{level}.2" for level in levels), transform=subtract), directory
    )


@pytest.mark.parametrize(
    ("biases", "levels"), [(OBJECTNESS_BIASES, range(3)), (OBJECTNESS_BIASES, [1]), (FIRST_CLASS_BIASES, range(3))]
)
def test_lowered_biases_are_detected_where_scores_are_near_zero(tmp_path, biases, levels):
    weights = save_shifted_checkpoint(tmp_path / "low_scores.pt", -9 if biases is OBJECTNESS_BIASES else -12, biases)
    report = export(weights, include=["onnx"])
    assert check_parity(weights, report.onnx).passed
    model = lower_biases(report.onnx, biases, levels, tmp_path)
    verdict = check_parity(weights, model)
    assert verdict.culprit == TENSORS
    column = "objectness" if biases is OBJECTNESS_BIASES else "class"
    assert [problem.partition(":")[0] for problem in verdict[TENSORS].problems] == [f"{column} logit error"]
    if biases is OBJECTNESS_BIASES:  # the manifest's probe output stores only each row's best class
        with pytest.raises(CheckError, match="objectness logit error"):
            load_or_infer_manifest(open_onnx(model), None)


def test_find_output_mismatch_compares_logits(tmp_path):
    report = export(save_shifted_checkpoint(tmp_path / "low_scores.pt", -4), include=["onnx"])
    model, probe = (
        lower_biases(report.onnx, OBJECTNESS_BIASES, range(3), tmp_path),
        make_probe_input(report.manifest.imgsz),
    )
    assert not find_output_mismatch(run_onnx(report.onnx, probe)[0], report.manifest)
    assert "objectness logit error" in find_output_mismatch(run_onnx(model, probe)[0], report.manifest)


def test_lowered_objectness_of_a_real_checkpoint_fails(real, tmp_path):
    weights = real / "weights/official/yolov5n.pt"
    model = export(weights, imgsz=320, include=["onnx"], output_dir=tmp_path).onnx
    model = lower_biases(model, slice(4, None, 85), range(3), tmp_path)
    assert check_parity(weights, model).culprit == TENSORS
    with pytest.raises(CheckError, match="objectness logit error"):
        load_or_infer_manifest(open_onnx(model), None)


def test_saturated_scores_are_inconclusive(tmp_path):
    weights = save_shifted_checkpoint(tmp_path / "saturated.pt", -30)
    arguments = ["--weights", weights, "--model", export(weights, include=["onnx"]).onnx, "--output-dir", "report"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert (result.exit_code, "INCONCLUSIVE: no scores were compared" in result.output) == (1, True)


def test_export_of_another_checkpoint_fails_even_within_tolerances(demo_onnx, tmp_path):
    verdict = check_parity(save_shifted_checkpoint(tmp_path / "other.pt", 0.01), demo_onnx)
    assert (verdict.culprit, verdict[TENSORS].status) == (CONTRACT, "passed")
    assert "another checkpoint: demo.pt" in verdict[CONTRACT].findings[0]
    int8_model = WEIGHTS.with_name("demo-int8.onnx")
    assert check_parity(WEIGHTS, int8_model).passed
    assert check_parity(tmp_path / "other.pt", int8_model).culprit == CONTRACT


def test_the_same_weights_in_another_file_pass(demo_onnx, tmp_path):
    (tmp_path / "last.pt").write_bytes(serialize_checkpoint(load_checkpoint(WEIGHTS), training={"epoch": 1}))
    assert check_parity(tmp_path / "last.pt", demo_onnx).passed


def make_matches(image_count, miss_count):
    class_id = np.zeros(1, np.int64)
    return [
        Matches(class_id, np.float32([0.9 if hit else 0.1]), np.full((1, 10), HIT if hit else MISS, np.uint8), class_id)
        for hit in np.arange(image_count) >= miss_count
    ]


@pytest.mark.parametrize(
    ("image_count", "miss_count", "status"),
    [(47, 0, "passed"), (47, 1, "inconclusive"), (1, 1, "inconclusive"), (47, 12, "failed"), (940, 20, "failed")],
)
def test_a_map_drop_above_its_limit_never_passes(image_count, miss_count, status):
    stage = check_accuracy(
        make_matches(image_count, miss_count), make_matches(image_count, 0), ["a"], DEFAULT_TOLERANCES["int8"]
    )
    verdict = Verdict("a.pt", "a.onnx", "test", "int8", image_count, [stage])
    assert (verdict.status, json.loads(to_json(verdict))["status"]) == (status, status)
    assert ElementTree.fromstring(to_junit(verdict)).get("failures") == str(int(status != "passed"))
    if status == "inconclusive":
        assert image_count < verdict.required_images < 940
        assert verdict.headline.startswith("INCONCLUSIVE")
        assert f"About {verdict.required_images} images" in verdict.headline


@pytest.mark.parametrize(("miss_count", "status"), [(0, "passed"), (2, "inconclusive"), (12, "failed")])
def test_a_top_1_drop_above_its_limit_never_passes(miss_count, status):
    expected = np.tile(np.float32([1, 0]), (47, 1))
    actual = np.vstack([expected[:miss_count, ::-1], expected[miss_count:]])
    assert (
        classifier._check_accuracy(actual, expected, np.zeros(47, np.int64), DEFAULT_TOLERANCES["int8"]).status
        == status
    )


def make_detections(offsets, score=0.9):
    boxes = np.float32([[offset, 0, offset + 50, 50] for offset in offsets]).reshape(-1, 4)
    return Detections(boxes, np.full(len(boxes), score, np.float32), np.zeros(len(boxes), np.int64))


def compare_detections(actual, expected, suppressed=()):
    accumulator = DetectionAccumulator(["cat"], Thresholds())
    reference = ImageResult(None, None, make_detections(expected), candidates=make_detections([*expected, *suppressed]))
    accumulator.add_image(make_case(), ImageResult(None, None, make_detections(actual)), reference, [])
    return accumulator.make_stage(DEFAULT_TOLERANCES["fp16"])


@pytest.mark.parametrize(
    ("actual", "expected", "suppressed", "status"),
    [
        ([10], [0], [10], "passed"),
        ([10, 100, 200], [0, 100, 200], [10], "passed"),
        ([10, 100, 200], [0, 100, 200], [-10], "failed"),
        (range(10, 1000, 100), range(0, 1000, 100), range(10, 1000, 100), "failed"),
        ([0, 100, 200], [0, 19, 100, 200], [], "passed"),
        ([0, 100, 200], [0, 100, 200, 300], [], "inconclusive"),
        ([0, 100, 200, 300], [0, 100, 200], [], "inconclusive"),
    ],
    ids=["only box", "one neighbor", "moved box", "every neighbor", "at the IoU threshold", "lost", "extra"],
)
def test_nms_ties_are_tolerated_only_up_to_the_count_limit(actual, expected, suppressed, status):
    assert compare_detections(actual, expected, suppressed).status == status


def test_stage_3_has_bounded_memory_and_decode_runs(demo_onnx, monkeypatch):
    checkpoint = load_checkpoint(WEIGHTS)
    model, random = open_onnx_model(demo_onnx, None, checkpoint.imgsz), np.random.default_rng(0)
    run_session, run_counts, peaks = Session.__call__, [], []

    def count_run(*arguments):
        run_counts[-1] += 1
        return run_session(*arguments)

    monkeypatch.setattr(Session, "__call__", count_run)
    for image_count in (50, 500):
        labels = random.uniform(0.2, 0.21, (image_count, 100, 5)).astype(np.float32)
        labels[..., 0], labels[:, ::2, 3:] = 0, 0.001
        cases = [
            Case(Sample(Path("a.jpg"), rows), Letterbox.from_sizes(model.size, model.size), True) for rows in labels
        ]
        run_counts.append(0)
        tracemalloc.start()
        stage = check_round_trip(model, checkpoint, cases, DEFAULT_TOLERANCES["fp32"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (stage.status, stage.findings[0].split()[0]) == ("passed", str(50 * image_count))
    assert peaks[1] < 1.5 * peaks[0]
    assert run_counts[1] < 2 * run_counts[0] < 100
