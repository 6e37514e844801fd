from dataclasses import replace
from pathlib import Path

import pytest

from exporter.demo import WEIGHTS
from exporter.errors import InputError
from exporter.training.job import resume, train
from exporter.training.settings import Settings
from tests.training.test_job import CPU_OPTIONS, TINY_SETTINGS


def test_concurrent_runs_get_separate_directories(shapes):
    settings, reports = replace(TINY_SETTINGS, epochs=1), []

    def start_second_run(topic, text):
        if topic == "Model":
            reports.append(train(shapes, settings, machine=CPU_OPTIONS))

    reports.append(train(shapes, settings, machine=replace(CPU_OPTIONS, on_message=start_second_run)))
    assert [report.folder.name for report in reports] == ["exp2", "exp"]


def test_failed_start_leaves_no_directory():
    with pytest.raises(InputError):
        train("none.yaml", TINY_SETTINGS, machine=CPU_OPTIONS)
    assert not Path("runs").exists()


def test_weights_accepts_path_object(shapes):
    settings = Settings(weights=WEIGHTS, imgsz=64, epochs=1, amp=False)
    assert (
        resume(train(shapes, settings, machine=CPU_OPTIONS).folder, machine=CPU_OPTIONS, weights=WEIGHTS).best_epoch
        == 1
    )


def test_unknown_optimizer_is_rejected():
    with pytest.raises(InputError, match="SGD, Adam, AdamW, got 'sgd'"):
        Settings(optimizer="sgd")
