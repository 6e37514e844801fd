"""The flags that come from upstream's scripts."""

import csv
import importlib
import os
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from exporter.cli import upstream_flags
from exporter.cli.command import create_progress_logger
from exporter.core.detections import Detections
from exporter.demo import WEIGHTS
from exporter.demo.shapes import draw_scene
from exporter.export import export
from exporter.model.checkpoint import load_checkpoint
from exporter.model.native_format import serialize_checkpoint
from exporter.runtime import Detector, run
from exporter.runtime.crops import crop_detections
from exporter.system.ownership import OverwriteError
from exporter.system.threads import count_available_cores
from tests.support.videos import write_video

SCENE = draw_scene(3)[0]


def invoke_command(name, *arguments):
    return CliRunner().invoke(importlib.import_module(f"exporter.cli.{name}").main, list(map(str, arguments)))


def test_csv_and_crops_keep_names_as_text_and_inside_the_directory(tmp_path):
    names = ("=1+1", "../up", 'a,"b"')
    (tmp_path / "named.pt").write_bytes(serialize_checkpoint(replace(load_checkpoint(WEIGHTS), names=names)))
    model = export(tmp_path / "named.pt", include=["onnx"]).onnx
    cv2.imwrite("a.png", SCENE)
    assert (
        invoke_command("run", model, "--source", "a.png", "--save-csv", "--save-crop", "--project", "out").exit_code
        == 0
    )
    detections, rows = (
        Detector(model)("a.png"),
        list(csv.DictReader(Path("out/exp/predictions.csv").read_text().splitlines())),
    )
    assert set(detections.class_id) == {0, 1, 2}
    assert [row["Prediction"] for row in rows] == [("'=1+1", *names[1:])[class_id] for class_id in detections.class_id]
    for number, ((x1, y1, x2, y2), _, class_id) in enumerate(detections, 1):
        crop = cv2.imread(f"out/exp/crops/{('=1+1', '_._up', 'a,_b_')[class_id]}/a-{number}.jpg")
        assert np.abs(crop.astype(int) - SCENE[int(y1) : int(np.ceil(y2)), int(x1) : int(np.ceil(x2))]).mean() < 8


def test_second_run_removes_its_stale_crops_and_keeps_edited_ones(demo_onnx):
    cv2.imwrite("a.png", SCENE)
    write_video(Path("b.mp4"), 2)
    for max_det in (10, 1):
        report = run(
            Detector(demo_onnx, max_det=max_det, conf_thres=0.01), ["a.png", "b.mp4"], save_crop=True, output_dir="out"
        )
        paths = list(Path("out/crops").rglob("*.jpg"))
        assert len(paths) == report.counts.total()
    paths[0].write_bytes(b"edited")
    with pytest.raises(OverwriteError):
        run(Detector(demo_onnx), ["a.png", "b.mp4"], save_crop=True, output_dir="out")


def test_rotated_crop_is_upright():
    detections = Detections(
        np.zeros((1, 4)), np.ones(1), np.zeros(1, int), xywhr=np.float32([[50, 40, 30, 20, np.pi / 2]])
    )
    np.testing.assert_array_equal(next(crop_detections(SCENE, detections)), np.rot90(SCENE[25:55, 40:60]))


def test_drawing_flags_and_numbered_directories(demo_onnx):
    cv2.imwrite("a.png", SCENE)
    flag_sets = [], ["--hide-conf"], ["--hide-labels"], ["--hide-labels", "--line-thickness", 1]
    for flags in flag_sets:
        assert invoke_command("run", demo_onnx, "--source", "a.png", "--name", "x", *flags).exit_code == 0
    changed_counts = [(cv2.imread(f"runs/detect/x{number}/a.png") != SCENE).sum() for number in ("", 2, 3, 4)]
    assert changed_counts == sorted(set(changed_counts), reverse=True)
    result = invoke_command("run", demo_onnx, "--source", "a.png", "--name", "x", "--exist-ok", "--classes", "disc", 1)
    assert f"Saved      {Path('runs/detect/x')}\n" in result.output and "star" not in result.output


def test_single_cls_and_save_period(shapes):
    flags = "--weights", WEIGHTS, "--data", shapes, "--epochs", 3, "--single-cls", "--save-period", 2, "--name", "a"
    Path("runs/train/a").mkdir(parents=True)
    Path("runs/train/a/epoch2.pt").write_text("another tool's")
    assert "refusing to replace" in invoke_command("train", *flags, "--exist-ok").output
    assert invoke_command("train", *flags).exit_code == 0
    assert sorted(path.name for path in Path("runs/train/a2").glob("*.pt")) == ["best.pt", "epoch2.pt", "last.pt"]
    assert load_checkpoint(Path("runs/train/a2/epoch2.pt")).names == ("item",)


@pytest.mark.parametrize("name", ["run", "val", "export", "train"])
def test_every_other_flag_gets_advice(name):
    for flag, advice in getattr(upstream_flags, f"{name.upper()}_FLAGS").items():
        result = invoke_command(name, flag)
        assert result.exit_code == 2 and advice in result.output


@pytest.mark.parametrize("name", ["export", "info", "parity", "train"])
def test_threads_limits_the_cores(name):
    invoke_command(name, "--threads", 1, *(["missing.onnx"] if name == "info" else []))
    assert (count_available_cores(), os.environ["OMP_NUM_THREADS"]) == (1, "1")


def test_progress_is_logged_once_in_each_interval(capsys, monkeypatch):
    monkeypatch.setattr("exporter.cli.command.time.monotonic", iter([0, 5, 10, 15, 21]).__next__)
    log_progress = create_progress_logger(10)
    for done in range(4):
        log_progress("Detecting", done, 9)
    monkeypatch.undo()
    assert (
        capsys.readouterr().err == "Progress   Detecting 1 of 9, after 10 s\nProgress   Detecting 3 of 9, after 21 s\n"
    )
