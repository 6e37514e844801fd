"""Default exports on OpenCV's DNN module: the installed release, and those that Ubuntu 22.04 and Debian 12 have."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from exporter.core.letterbox import to_tensor
from exporter.evaluation.drift import LIMITS, find_tolerance_violations, measure_outputs
from exporter.graph.onnx_file import open_onnx
from tests.support.anchor_free import GENERATIONS
from tests.support.anchor_free_tasks import HEADS
from tests.support.checks import run_onnx, run_python

PROGRAM = """
import cv2, numpy as np
assert cv2.__version__.startswith({version!r})
for index, path in enumerate({paths}):
    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(np.load("input.npy"))
    np.save(f"output{{index}}.npy", network.forward("output0"))
"""


def install_opencv(release, root):
    """Install into the git-ignored build directory, once. These releases need NumPy 1."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 13):
        pytest.skip("the old releases need x86-64 Linux and Python 3.12 or earlier")
    directory = root / "build" / f"opencv-{release}-{sys.version_info[1]}"
    if not directory.exists():
        partial_directory = directory.with_name(f"{directory.name}.partial")
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--upgrade",
            "--target",
            partial_directory,
        ]
        subprocess.run([*pip, f"opencv-python-headless=={release}", "numpy==1.26.4"], check=True)
        partial_directory.rename(directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("release", ["4.5.5.64", "4.6.0.66", None])
def test_default_export_gives_onnx_runtimes_output(
    release, onnx_file, export_anchor_free, export_task, sample_images, request
):
    paths = [
        onnx_file,
        *(export_anchor_free(name).onnx for name in GENERATIONS),
        *(export_task(head).onnx for head in HEADS),
    ]
    tensor = to_tensor(sample_images[:1], (128, 128))
    np.save("input.npy", tensor)
    environment = {"PYTHONPATH": str(install_opencv(release, request.config.rootpath))} if release else {}
    program = PROGRAM.format(version=release[:5] if release else "5", paths=list(map(str, paths)))
    process = run_python(program, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    for index, path in enumerate(paths):
        head, actual = open_onnx(path).manifest.head, np.load(f"output{index}.npy")
        drift = measure_outputs(actual, run_onnx(path, tensor), head, (128, 128))
        assert find_tolerance_violations(drift, LIMITS["fp32"]) is None, path
