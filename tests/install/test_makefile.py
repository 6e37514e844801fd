"""The Makefile's commands, run with a stub for Python and for each installed script."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from exporter.core.manifest import Manifest

ROOT = Path(__file__).parents[2]
STUB = """#!/bin/sh
(IFS='|'; echo "${0##*/}|$*") >> calls.log
if [ "$2" = venv ]; then
    mkdir -p "$3/bin"
    for name in python pip yolo-export yolo-parity yolo-run; do cp "$0" "$3/bin/$name"; done
fi
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("make"), reason="needs make on Linux")


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "python").write_text(STUB)
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "calls.log").touch()
    return tmp_path


def run_make(clone, *arguments):
    """The environment holds only PATH, so the variables of an enclosing make do not apply."""
    command = ["make", "PYTHON=./python", *arguments]
    return subprocess.run(command, cwd=clone, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)


def read_calls(clone, prefix):
    return [line.split("|") for line in (clone / "calls.log").read_text().splitlines() if line.startswith(prefix)]


def write_engine(path, executed, mtime):
    manifest = Manifest.from_json((ROOT / "tests/fixtures/manifest-1/tiny.rtx.engine.json").read_text(), path)
    engine = replace(manifest.engine, executed=executed)
    Path(f"{path}.json").write_text(replace(manifest, engine=engine).to_json())
    path.touch()
    os.utime(path, (mtime, mtime))


@pytest.mark.parametrize(
    ("invocations", "expected_installs", "expected_environments"),
    [
        (["run", "run", "gate"], [".[tensorrt-rtx]"], [".venv"]),
        (["run EXTRAS="], ["."], [".venv"]),
        (["run", "run EXTRAS=openvino,serving"], [".[tensorrt-rtx]", ".[openvino,serving]"], [".venv"]),
        (["run", "test"], [".[tensorrt-rtx]", ".[dev]"], [".venv"]),
        (["test", "kernels", "check-installs", "gate", "run"], [".[dev]"], [".venv"]),
        (["test", "run EXTRAS=tensorrt-rtx-cu12"], [".[dev]", ".[tensorrt-rtx-cu12]"], [".venv", ".venv-cuda12"]),
        (["run EXTRAS=cuda12"], [".[cuda12]"], [".venv-cuda12"]),
    ],
)
def test_each_target_installs_its_extras_once(clone, invocations, expected_installs, expected_environments):
    for invocation in invocations:
        result = run_make(clone, *invocation.split())
        assert result.returncode == 0, result.stderr
    assert [call[-1] for call in read_calls(clone, "python|-m|pip")] == expected_installs
    assert [call[-1] for call in read_calls(clone, "python|-m|venv")] == expected_environments


@pytest.mark.parametrize(("arguments", "is_filtered"), [([], True), (["SLOW=1"], False)])
def test_slow_tests_run_only_on_request(clone, arguments, is_filtered):
    assert run_make(clone, "test", *arguments).returncode == 0
    [call] = read_calls(clone, "python|-m|pytest")
    assert ("not slow" in call) == is_filtered


@pytest.mark.parametrize(
    ("invocation", "message"),
    [("run WEIGHTS=best.pt", "Usage"), ("run SOURCE=images", "Usage"), ("test EXTRAS=cuda12", "CUDA 13 wheels")],
)
def test_wrong_usage_fails_before_installing(clone, invocation, message):
    result = run_make(clone, *invocation.split())
    assert result.returncode != 0 and message in result.stderr
    assert read_calls(clone, "python|-m|pip") == []


@pytest.mark.parametrize(
    ("engines", "expected_suffix"),
    [
        ({}, ".onnx"),
        ({".engine": (True, 1000)}, ".engine"),
        ({".engine": (True, 999)}, ".onnx"),
        ({".rtx.engine": (False, 1001)}, ".onnx"),
        ({".engine": (True, 999), ".rtx.engine": (True, 1001)}, ".rtx.engine"),
    ],
)
def test_run_selects_an_engine_that_this_export_executed(clone, engines, expected_suffix):
    prefix = "my out/best v1.2"
    (clone / "my out").mkdir()
    (clone / f"{prefix}.onnx").touch()
    os.utime(clone / f"{prefix}.onnx", (1000, 1000))
    for suffix, (executed, mtime) in engines.items():
        write_engine(clone / f"{prefix}{suffix}", executed, mtime)
    result = run_make(clone, "run", "WEIGHTS=my weights/best v1.2.pth", "SOURCE=my images", "OUT=my out")
    assert result.returncode == 0, result.stderr
    assert read_calls(clone, "yolo-export")[0][1:3] == ["--weights", "my weights/best v1.2.pth"]
    assert read_calls(clone, "yolo-run")[0][1:4] == [prefix + expected_suffix, "--source", "my images"]
