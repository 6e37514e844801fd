import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from exporter.cli.export import main
from exporter.engine import probe
from exporter.graph.onnx_file import open_onnx
from tests.support.checks import read_directory, run_command, run_python


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_upstreams_flags_work(weights, tmp_path):
    flags = ["--img", 64, 96, "--batch-size", 2, "--half", "--simplify", "--include", "onnx", "--opset", 12]
    assert invoke("--weights", weights, *flags, "--output-dir", tmp_path).exit_code == 0
    assert list(read_directory(tmp_path)) == [Path("tiny.onnx")]
    manifest = open_onnx(tmp_path / "tiny.onnx").manifest
    assert (manifest.imgsz, manifest.batch_size, manifest.precision, manifest.opset) == ((64, 96), 2, "fp16", 12)


def test_bad_checkpoint_exits_2_with_one_line_and_no_output(weights, tmp_path):
    (tmp_path / "cut.pt").write_bytes(weights.read_bytes()[:1000])
    result = run_command("yolo-export", "--weights", tmp_path / "cut.pt", "--output-dir", tmp_path / "out")
    assert result.returncode == 2
    assert result.stderr.startswith(f"Error: {tmp_path / 'cut.pt'}: the file is truncated")
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_without_tensorrt_the_default_prints_a_finishing_command_that_works(weights, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(probe, "find_spec", lambda _: None)
        refused = invoke("--weights", weights, "--include", "engine", "--output-dir", tmp_path)
        assert (refused.exit_code, read_directory(tmp_path)) == (2, {Path("tiny.onnx"): mock.ANY})
        result = invoke("--weights", weights, "--dynamic", "--max-shape", "4x3x256x256", "--output-dir", tmp_path)
    assert (result.exit_code, list(read_directory(tmp_path))) == (0, [Path("tiny.onnx")])
    (finish,) = [line for line in result.output.splitlines() if "yolo-export --weights" in line]
    finished = run_command(*shlex.split(finish))
    assert finished.returncode == 0
    assert "to 4x3x256x256" in finished.stdout


@pytest.mark.slow
def test_full_disk_preserves_existing_files(weights, tmp_path):
    invoke("--weights", weights, "--output-dir", tmp_path)
    before = read_directory(tmp_path)

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    for include in ("onnx", "engine"):
        flags = ["--imgsz", 64, "--include", include, "--output-dir", tmp_path]
        result = run_command("yolo-export", "--weights", weights, *flags, preexec_fn=small_disk)
        assert (result.returncode, read_directory(tmp_path)) == (1, before)
        assert "File too large" in result.stderr
        assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_build_preserves_existing_files(weights, tmp_path, monkeypatch, interruption):
    out, scratch = tmp_path / "out", tmp_path / "scratch"
    scratch.mkdir()
    invoke("--weights", weights, "--output-dir", out)
    before = read_directory(out)
    monkeypatch.setenv("TMPDIR", str(scratch))
    words = [Path(sys.executable).with_name("yolo-export"), "--weights", weights, "--imgsz", "64", "--output-dir", out]

    def with_ctrl_c():  # a shell turns it off for background jobs
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=with_ctrl_c) as process:
        while process.poll() is None and not list(scratch.glob("yolo-export-*/model.onnx")):
            time.sleep(0.005)
        process.send_signal(interruption)
        assert process.stderr.read() == "Interrupted.\n"
    assert (process.returncode, read_directory(out), list(scratch.glob("yolo-export-*"))) == (130, before, [])


@pytest.mark.parametrize("name", ["export", "info", "run"])
def test_help_loads_no_heavy_library(name):
    code = f"""
import sys
from exporter.cli.{name} import main
main(["--help"], standalone_mode=False)
print(sorted({{"cv2", "numpy", "onnx", "torch"}} & set(sys.modules)))"""
    assert run_python(code).stdout.endswith("\n[]\n")
