"""The images are not built here."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.checks import run_command

DOCKERFILE = Path(__file__).parents[1] / "Dockerfile"


@pytest.mark.skipif(not Path(sys.executable).with_name("hadolint").exists(), reason="needs hadolint")
def test_it_passes_the_linter():
    result = run_command("hadolint", DOCKERFILE)
    assert result.returncode == 0, result.stdout


def test_no_target_ends_as_root():
    stages = re.split(r"^FROM ", DOCKERFILE.read_text(), flags=re.M)[1:]
    assert [re.findall(r"^USER (\S+)", stage, flags=re.M)[-1] for stage in stages] == ["10001", "10001"]


def test_full_stage_uninstalls_the_runtime_distribution_before_installing():
    stages = re.split(r"^FROM ", DOCKERFILE.read_text(), flags=re.M)[1:]
    assert [re.findall(r"pip (\w+) --\S+ (\S+)", stage) for stage in stages] == [
        [("install", "/opt/yolo-export/runtime")],
        [("uninstall", "yolo-export-runtime"), ("install", "/opt/yolo-export")],
    ]
