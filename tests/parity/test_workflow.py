import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from exporter.demo import WEIGHTS
from exporter.demo.dataset import unpack_demo

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / "examples/parity.yml").read_text())


@pytest.mark.slow
def test_cpu_job_of_example_workflow_passes_on_demo_model(tmp_path):
    weights, _ = unpack_demo(tmp_path / "demo")
    variables = {"WEIGHTS": str(weights), "DATA": str(weights.with_name("data.yaml")), "MODEL": "out/demo"}
    variables["BASELINE"] = str(WEIGHTS.with_name("demo-fp16.onnx"))
    assert variables.keys() < WORKFLOW["env"].keys()
    environment = os.environ | variables | {"GITHUB_STEP_SUMMARY": "summary.md"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    for step in WORKFLOW["jobs"]["cpu"]["steps"]:
        if "run" in step and not step["run"].startswith("pip "):
            subprocess.run(["bash", "-ec", step["run"]], env=environment, cwd=tmp_path, check=True, capture_output=True)
    headlines = [line for line in (tmp_path / "summary.md").read_text().splitlines() if line.startswith("## ")]
    assert headlines == ["## PASSED"] * 2
