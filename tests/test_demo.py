import json
import re
import shlex
from pathlib import Path

import pytest

from exporter.demo import WEIGHTS
from exporter.demo.dataset import write_dataset
from exporter.parity.job import check_parity
from tests.support.checks import run_command


@pytest.mark.slow
def test_demo_export_and_suggested_parity_command_succeed():
    export_process = run_command("yolo-export", "--demo", "--fp16")
    assert (export_process.returncode, export_process.stderr) == (0, "")
    assert int(re.search(r"found (\d+) shapes in 32 images", export_process.stdout)[1]) > 50
    parity_process = run_command(*shlex.split(export_process.stdout.splitlines()[-1])[1:])
    assert (parity_process.returncode, parity_process.stderr) == (0, "")
    stages = json.loads(Path("runs/parity/exp/parity.json").read_text())["stages"]
    assert [stage["status"] for stage in stages] == ["passed"] * 6


@pytest.mark.slow
def test_demo_model_meets_size_and_map_limits_on_held_out_scenes(demo_onnx, tmp_path):
    verdict = check_parity(WEIGHTS, demo_onnx, data=write_dataset(tmp_path, train=[], val=range(5000, 5150)))
    assert WEIGHTS.stat().st_size < 1_000_000
    assert min(map50 for _, map50, _ in verdict["mAP"].tables[0].rows) >= 0.9
