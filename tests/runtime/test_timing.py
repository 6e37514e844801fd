import os
from functools import partial

import pytest
from click.testing import CliRunner

import exporter.runtime
from exporter.cli.run import main
from tests.support.checks import read_directory


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    """Isolate the environment variables that the command sets."""
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_benchmark_prints_each_stage_and_writes_nothing(onnx_file, images, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter.runtime, "benchmark", partial(exporter.runtime.benchmark, seconds=0))
    monkeypatch.chdir(tmp_path)
    before = read_directory(tmp_path)
    result = CliRunner().invoke(main, [str(onnx_file), "--benchmark", "--source", str(images), "--device", "cpu"])
    assert "9 of yours" in result.output
    rows = {name: values for name, *values in map(str.split, result.output.splitlines()[3:])}
    assert list(rows) == ["letterbox", "network", "NMS", "whole", "overlapped"]
    assert all(float(value) > 0 for values in rows.values() for value in values)
    assert read_directory(tmp_path) == before


def test_inapplicable_flags_are_rejected(onnx_file):
    for arguments, cause in (
        (["--benchmark", "--save-txt"], "writes no detections"),
        (["--benchmark", "--batch-size", "8"], "in batches of 1"),
        ([], "Missing option '--source'"),
    ):
        result = CliRunner().invoke(main, [str(onnx_file), *arguments])
        assert (result.exit_code, cause in result.output) == (2, True)
