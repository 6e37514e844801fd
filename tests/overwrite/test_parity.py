import json
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from exporter.cli.parity import main
from exporter.demo import WEIGHTS
from exporter.parity.job import check_parity
from tests.support.outputs import RELEASED_OUTPUTS, append_text, assert_refused, get_mode, list_names, replace_bytes

REPORTS = ["parity.html", "parity.json", "parity.md", "parity.xml"]


@pytest.fixture(scope="module")
def run_gate(demo_onnx, shapes):
    return partial(check_parity, WEIGHTS, demo_onnx, source=shapes.parent / "images/val/10[0-3].png", output_dir="out")


@pytest.fixture(scope="module")
def current_reports(run_gate, tmp_path_factory):
    run_gate(output_dir=(directory := tmp_path_factory.mktemp("reports")), cache=False)
    return directory


@pytest.fixture(params=["current", "released"])
def out(request, current_reports):
    return shutil.copytree(current_reports if request.param == "current" else RELEASED_OUTPUTS / "parity", Path("out"))


def test_earlier_reports_are_replaced_and_keep_their_mode(run_gate, out):
    (out / "parity.html").chmod(0o600)
    verdict = run_gate()
    assert json.loads((out / "parity.json").read_text())["model"] == verdict.model
    assert (sorted(path.name for path in out.iterdir()), get_mode(out / "parity.html")) == (REPORTS, 0o600)


def test_gate_that_crashes_leaves_no_report(run_gate, out):
    with pytest.raises(MemoryError):
        run_gate(progress=mock.Mock(side_effect=MemoryError))
    assert list_names(out) == []


@pytest.mark.parametrize("name", REPORTS)
def test_appended_report_is_refused(run_gate, out, name):
    append_text(out / name)
    assert_refused(run_gate, out, name)


def test_edited_report_needs_overwrite(run_gate, current_reports, demo_onnx, shapes, monkeypatch):
    out = shutil.copytree(current_reports, Path("out"))
    replace_bytes(out / "parity.md", b"Result", b"Approved")
    assert_refused(run_gate, out, "parity.md")
    monkeypatch.setattr("exporter.training.memory.retain_freed_memory", lambda: None)
    arguments = ["--weights", WEIGHTS, "--model", demo_onnx, "--data", shapes, "--output-dir", out, "--overwrite"]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    assert "Approved" not in (out / "parity.md").read_text()
