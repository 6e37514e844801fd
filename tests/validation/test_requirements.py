"""yolo-val as a gate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.evaluation.metrics import HIT, Matches
from exporter.model.checkpoint import load_checkpoint
from exporter.validation import Requirements, validate_models
from exporter.validation.measurement import Measurement
from exporter.validation.metrics import MeanAveragePrecision
from exporter.validation.requirement_checks import check_baseline
from tests.support.checks import run_command

NAMES = load_checkpoint(WEIGHTS).names


@pytest.fixture(scope="module")
def stored_baseline(demo_onnx, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    validate_models(demo_onnx, data, output_dir=directory)
    return directory / "val.json"


def remove_last_class(weight, bias):
    weight[:, 7], bias[:, 7] = 0, -20


def reverse_classes(weight, bias):
    weight[:, 5:], bias[:, 5:] = weight[:, 5:].flip(1), bias[:, 5:].flip(1)


def test_worse_model_exits_with_1_and_names_its_class_and_images(export_variant, data, stored_baseline):
    result = run_command("yolo-val", export_variant(remove_last_class), "--data", data, "--baseline", stored_baseline)
    assert result.returncode == 1
    assert f"Classes that lost more than 5 points: {NAMES[2]} " in result.stdout
    assert f"Images with more errors: {data.parent}/images/val/" in result.stdout
    assert "<failure" in Path("runs/val/exp/val.xml").read_text()


def test_better_model_exits_with_0(export_variant, demo_onnx, data):
    flags = "--weights", demo_onnx, "--data", data, "--baseline", export_variant(remove_last_class)
    result = run_command("yolo-val", *flags, "--min-map", 50, "--project", "runs", "--name", "a", "--exist-ok")
    assert result.returncode == 0
    content = json.loads(Path("runs/a/val.json").read_text())
    assert content["models"][1]["difference"]["low"] > 0.1
    assert content["map50_95"] == content["models"][1]["overall"]["scores"]["mAP50-95"] < content["map50"] <= 1


def test_equal_model_with_reordered_classes_passes(export_variant, data, stored_baseline):
    model = export_variant(reverse_classes, tuple(name.upper() for name in reversed(NAMES)))
    report = validate_models(model, data, requirements=Requirements(baseline=stored_baseline))
    assert report.passed and report.models[0].difference.change == pytest.approx(0, abs=1e-6)


def test_stored_baseline_applies_to_the_same_labels_under_other_ids_only(demo_onnx, data, stored_baseline, tmp_path):
    directory, requirements = shutil.copytree(data.parent, tmp_path / "copy"), Requirements(baseline=stored_baseline)
    for path in directory.glob("labels/val/*"):
        path.write_text("".join(f"{2 - int(line[0])}{line[1:]}" for line in path.read_text().splitlines(True)))
    (directory / "data.yaml").write_text(json.dumps({"val": "images/val", "names": NAMES[::-1]}))
    report = validate_models(demo_onnx, directory / "data.yaml", requirements=requirements)
    assert report.passed and report.models[0].difference.change == pytest.approx(0, abs=1e-9)
    with pytest.raises(InputError, match="other thresholds"):
        validate_models(demo_onnx, data, requirements=requirements, iou_thres=0.5)
    path.write_text("")
    with pytest.raises(InputError, match="other images or labels"):
        validate_models(demo_onnx, directory / "data.yaml", requirements=requirements)


def test_minimums(demo_onnx, data):
    (result,) = validate_models(demo_onnx, data).models
    score, lowest = result.overall.scores["mAP50-95"], min(result.classes, key=lambda row: row.scores["mAP50-95"])
    assert validate_models(demo_onnx, data, requirements=Requirements(min_map=100 * score)).passed
    assert not validate_models(demo_onnx, data, requirements=Requirements(min_map=100 * score + 1e-6)).passed
    report = validate_models(
        demo_onnx, data, requirements=Requirements(min_class_map=100 * lowest.scores["mAP50-95"] + 1e-6)
    )
    assert not report.passed and report.stages[0].findings[0].startswith(f"Classes below their minimum: {lowest.name} ")


def make_measurement(hits):
    """`hits` is [classes, images]. Each image has one label and one detection of each class."""
    class_ids, confidence = (
        np.arange(len(hits)),
        np.random.default_rng(0).uniform(0.3, 1, np.shape(hits)).astype(np.float32),
    )
    matches = [
        Matches(class_ids, scores, np.repeat(HIT * outcome[:, None], 10, axis=1).astype(np.uint8), class_ids)
        for outcome, scores in zip(np.transpose(hits), confidence.T, strict=True)
    ]
    return Measurement("model", MeanAveragePrecision(), matches)


def compare_hits(actual, expected):
    images = [Path(f"{index}.jpg") for index in range(len(actual[0]))]
    return check_baseline(
        make_measurement(actual), make_measurement(expected), Requirements(), list(map(str, range(len(actual)))), images
    )


def test_lost_class_fails_although_the_mean_is_kept():
    everywhere, nowhere = np.ones(30, int), np.zeros(30, int)
    stage = compare_hits([nowhere, everywhere], [everywhere, nowhere])
    assert (stage.status, stage.checks[0].value) == ("failed", 0)
    assert stage.findings[0] == "Classes that lost more than 5 points: 0 100.0 to 0.0"


def test_drop_that_chance_could_explain_is_inconclusive():
    stage = compare_hits([np.arange(30) > 0], [np.ones(30, int)])
    assert stage.status == "inconclusive" and stage.checks[0].required_images > 30


def test_equally_good_model_fails_no_class():
    actual, expected = np.random.default_rng(1).random((2, 80, 30)) < 0.7
    stage = compare_hits(actual, expected)
    assert stage.checks[1].passed and "which chance could explain" in stage.findings[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-map", "0.35"], "Did you mean 35?"),
        (["--max-map-drop", "0.1"], "need --baseline"),
        (["--half"], "Export with --fp16"),
        (["--baseline", "other.json"], "is not a val.json"),
        (["--baseline", "val.json", "--output-dir", "."], "would replace its baseline"),
        (["--output-dir", ".", "--save-json"], "refusing to replace predictions.json"),
    ],
)
def test_bad_input_exits_with_2_and_keeps_every_file(demo_onnx, data, stored_baseline, flags, message):
    shutil.copy(stored_baseline, "val.json")
    for name in ("other.json", "predictions.json"):
        Path(name).write_text("[]")
    result = run_command("yolo-val", demo_onnx, "--data", data, *flags)
    assert result.returncode == 2 and message in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["other.json", "predictions.json", "val.json"]


def test_unreadable_image_fails_the_run(demo_onnx, data, tmp_path):
    directory = shutil.copytree(data.parent, tmp_path / "copy")
    next(directory.glob("images/val/*")).write_bytes(b"damaged")
    report = validate_models(demo_onnx, directory / "data.yaml")
    assert (report.headline, report.models[0].overall.images) == ("FAILED: 1 images could not be read", 39)
