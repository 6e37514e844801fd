"""--trust-repo with the minimal fork in repo/."""

import os
from pathlib import Path

import numpy as np
import pytest

from exporter.errors import InputError
from exporter.evaluation.known_answer import make_probe_input
from exporter.export import export
from exporter.parity.job import check_parity
from exporter.runtime import Detector
from tests.support.checks import read_directory, run_command, run_onnx, run_python

REPO = Path(__file__).with_name("repo")
SAVE_SCRIPT = """
import sys, numpy, torch
from unittest import mock
sys.dont_write_bytecode, sys.modules["a_plotting_package_that_is_not_installed"] = True, mock.Mock()
from exporter.evaluation.known_answer import make_probe_input
from models import common, yolo
torch.manual_seed(0)
for name, head in dict(attention={{}}, landmarks=dict(landmarks=4, implicit=True), plotted={{}}).items():
    model = yolo.Model(**head).half().float().eval()
    numpy.save(f"{directory}/{{name}}.npy", model(torch.from_numpy(make_probe_input((64, 96))))[0].detach().numpy())
    if name == "plotted":
        model.model[1] = common.Plotted()
    torch.save(dict(model=model.half(), opt=dict(imgsz=64)), f"{directory}/{{name}}.pt")
torch.manual_seed(0)
model = yolo.Model()
model.model[0][0] = common.Conv(1, 8, 2)
images = torch.from_numpy(make_probe_input((64, 64))[:, :1])
numpy.save("{directory}/grayscale.npy", model.eval()(images)[0].detach().numpy())
torch.save(dict(model=torch.nn.DataParallel(model), opt=dict(imgsz=64)), "{directory}/grayscale.pt")
"""


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    """Save the checkpoints, each with its expected output for the probe input."""
    checkpoint_directory = tmp_path_factory.mktemp("fork")
    assert run_python(SAVE_SCRIPT.format(directory=checkpoint_directory.as_posix()), cwd=REPO).stderr == ""
    return checkpoint_directory


def test_untrusted_fork_error_names_classes_and_trust_repo(checkpoint_directory, monkeypatch):
    monkeypatch.chdir(REPO)
    with pytest.raises(InputError, match=r"models\.common\.Attention\. Nothing was run.*--trust-repo DIR"):
        export(checkpoint_directory / "attention.pt", include=["onnx"])


@pytest.mark.slow
def test_fork_exports_in_fp16_passes_gate_and_runs(checkpoint_directory, tmp_path):
    weights, original_files = checkpoint_directory / "attention.pt", read_directory(REPO)
    flags = ["--trust-repo", REPO, "--fp16", "--dynamic", "--output-dir", tmp_path]
    result = run_command(
        "yolo-export", "--weights", weights, *flags, env=os.environ | {"FORK_MARKER": str(tmp_path / "executed")}
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert (read_directory(REPO), (tmp_path / "executed").exists()) == (original_files, False)
    model = tmp_path / "attention.onnx"
    np.testing.assert_allclose(
        run_onnx(model, make_probe_input((64, 96))), np.load(checkpoint_directory / "attention.npy"), atol=0.05
    )
    verdict = check_parity(weights, model, trust_repo=REPO)
    assert (verdict.passed, verdict["Target round trip"].status) == (True, "passed")
    detector = Detector(model)
    assert (detector.names, detector.backend) == (("plate", "face"), "ONNX Runtime on the CPU")


def test_landmark_columns_are_dropped(checkpoint_directory, tmp_path):
    options = {"imgsz": (64, 96), "include": ["onnx"], "output_dir": tmp_path}
    report = export(checkpoint_directory / "landmarks.pt", trust_repo=REPO, **options)
    expected = np.delete(np.load(checkpoint_directory / "landmarks.npy"), slice(5, 13), axis=2)
    np.testing.assert_allclose(run_onnx(report.onnx, make_probe_input((64, 96))), expected, atol=1e-3)
    assert "4 landmarks" in report.notes[-1]


def test_missing_package_used_by_layer_is_named(checkpoint_directory):
    with pytest.raises(InputError, match=r"use a_plotting_package_that_is_not_installed\.smooth\. Install"):
        export(checkpoint_directory / "plotted.pt", trust_repo=REPO, include=["onnx"])


def test_wrong_trust_repo_directory_is_reported(checkpoint_directory, tmp_path):
    with pytest.raises(InputError, match=r"No module named 'models'.*Check that --trust-repo"):
        export(checkpoint_directory / "attention.pt", trust_repo=tmp_path, include=["onnx"])
    with pytest.raises(InputError, match="is not a directory"):
        export(checkpoint_directory / "attention.pt", trust_repo=tmp_path / "none", include=["onnx"])


def test_wrapped_one_channel_fork_exports_with_rgb_input(checkpoint_directory, tmp_path):
    report = export(checkpoint_directory / "grayscale.pt", trust_repo=REPO, include=["onnx"], output_dir=tmp_path)
    rows = run_onnx(report.onnx, make_probe_input((64, 64))[:, :1].repeat(3, axis=1))
    np.testing.assert_allclose(rows, np.load(checkpoint_directory / "grayscale.npy"), atol=1e-3)
    assert report.manifest.names == ("plate", "face")
    assert any("converted to grayscale" in note for note in report.notes)
