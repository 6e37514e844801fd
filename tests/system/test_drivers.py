"""The installed commands on machines whose GPU cannot be used. The driver is a stand-in shared library."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from exporter.demo import WEIGHTS
from exporter.graph.onnx_file import open_onnx
from exporter.system.cuda_packages import get_tensorrt_cuda_version
from exporter.system.gpu import query_driver
from tests.support.checks import read_directory, run_command

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc") or query_driver().installed,
    reason="needs Linux with a C compiler and no NVIDIA driver",
)
SOURCE = Path(__file__).parents[1] / "support" / "stand_in_driver.c"
DRIVERS = {
    "old": (12020, "535.104.05", 0),
    "CUDA 11": (11080, "520.61.05", 0),
    "unusable": (13000, "580.65.06", 0),
    "no device": (13000, "580.65.06", 100),
    "mismatched": (13000, "580.65.06", 803),
    "crashing": (13000, "580.65.06", -1),
}
CAUSES = {
    "absent": "no NVIDIA driver is installed",
    "broken": "libcuda.so.1 cannot be loaded",
    "no device": "the driver shows no GPU",
    "mismatched": "different driver releases",
}


@pytest.fixture
def use_driver(tmp_path_factory, monkeypatch):
    def install(kind):
        directory = tmp_path_factory.mktemp("driver")
        if kind == "broken":
            (directory / "libcuda.so.1").write_bytes(b"\x7fELF")
        elif kind != "absent":
            cuda_version, release, status = DRIVERS[kind]
            defines = [f"-DCUDA_VERSION={cuda_version}", f'-DRELEASE="{release}"', f"-DINIT_STATUS={status}"]
            subprocess.run(["cc", "-shared", "-fPIC", *defines, SOURCE, "-o", directory / "libcuda.so.1"], check=True)
            shutil.copy(directory / "libcuda.so.1", directory / "libnvidia-ml.so.1")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(directory))

    return install


@pytest.fixture
def cuda13_wheels():
    if get_tensorrt_cuda_version("tensorrt-rtx") != "13":
        pytest.skip("needs the CUDA 13 wheels of TensorRT-RTX")


def read_machine_report():
    result = run_command("yolo-info", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    return report, {runtime["name"]: runtime for runtime in report["runtimes"]}


@pytest.mark.slow
def test_old_driver_gets_the_onnx_file_both_versions_and_the_install_command(use_driver, cuda13_wheels, tmp_path):
    use_driver("old")
    for include, status in (([], 0), (["--include", "engine"], 2)):
        result = run_command(
            "yolo-export", "--weights", WEIGHTS, "--fp16", *include, "--output-dir", tmp_path / str(status)
        )
        assert (result.returncode, list(read_directory(tmp_path / str(status)))) == (status, [Path("demo.onnx")])
        assert open_onnx(tmp_path / str(status) / "demo.onnx").manifest.verification
        for fact in ("driver 535.104.05 supports CUDA 12.2", "CUDA 13 (driver 580", "pip install tensorrt-rtx-cu12"):
            assert fact in result.stdout + result.stderr


def test_driver_on_which_tensorrt_cannot_start_gets_the_onnx_file(use_driver, cuda13_wheels, tmp_path):
    use_driver("unusable")
    result = run_command("yolo-export", "--weights", WEIGHTS, "--output-dir", tmp_path)
    assert (result.returncode, list(read_directory(tmp_path))) == (0, [Path("demo.onnx")])
    assert "TensorRT-RTX" in result.stdout.partition("No engine")[2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["broken", "no device"])
def test_export_without_a_usable_gpu_says_why_and_builds_a_portable_plan(use_driver, cuda13_wheels, tmp_path, kind):
    use_driver(kind)
    result = run_command("yolo-export", "--weights", WEIGHTS, "--output-dir", tmp_path)
    assert (result.returncode, result.stderr.count(CAUSES[kind])) == (0, 1)
    assert "Built only" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "suffix"),
    [*((kind, ".onnx") for kind in (*CAUSES, "old", "unusable")), ("old", ".pt"), ("unusable", ".pt")],
)
def test_auto_says_why_uses_the_cpu_and_prints_only_records(use_driver, demo_onnx, shapes, kind, suffix):
    use_driver(kind)
    model, image = WEIGHTS if suffix == ".pt" else demo_onnx, shapes.parent / "images/val/100.png"
    result = run_command("yolo-run", model, "--source", image, "--nosave", "--json", "-")
    (record,) = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, bool(record["detections"])) == (0, True)
    assert "ONNX Runtime on the CPU" in result.stderr
    if kind == "absent":
        assert "Not using" not in result.stderr
    else:
        assert CAUSES.get(kind, "Not using the Stand-in A10") in result.stderr
        assert "To fix it" in result.stderr


@pytest.mark.parametrize("kind", CAUSES)
def test_device_that_was_requested_must_work(use_driver, demo_onnx, images, kind):
    use_driver(kind)
    result = run_command("yolo-run", demo_onnx, "--source", images, "--device", "0")
    assert (result.returncode, CAUSES[kind] in result.stderr) == (2, True)


def test_engine_on_an_old_driver_names_the_driver(use_driver, cuda13_wheels, demo_onnx, images, tmp_path):
    assert run_command("yolo-export", "--weights", demo_onnx, "--output-dir", tmp_path).returncode == 0
    use_driver("old")
    result = run_command("yolo-run", tmp_path / "demo.rtx.engine", "--source", images)
    assert (result.returncode, "535.104.05 supports CUDA 12.2" in result.stderr) == (2, True)
    report = json.loads(run_command("yolo-info", tmp_path / "demo.rtx.engine", "--json").stdout)
    assert (report["can_run"], "pip install tensorrt-rtx-cu12" in report["cause"]) == (False, True)
    use_driver("unusable")
    result = run_command("yolo-run", tmp_path / "demo.rtx.engine", "--source", images)
    assert (result.returncode, result.stderr.startswith("Error: the NVIDIA driver cannot be called")) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cause"), [("absent", CAUSES["absent"]), ("crashing", "crashed with SIGABRT")])
def test_info_gives_the_drivers_cause_and_fix(use_driver, kind, cause):
    use_driver(kind)
    report, runtimes = read_machine_report()
    assert (report["gpus"], cause in report["driver"]["cause"], "driver" in report["driver"]["fix"]) == ([], True, True)
    assert (runtimes["ONNX Runtime, CPU"]["status"], runtimes["PyTorch, CUDA"]["status"]) == ("starts", "needs a GPU")


def test_info_advises_upgrading_a_cuda_11_driver(use_driver):
    use_driver("CUDA 11")
    report, _ = read_machine_report()
    assert (report["driver"]["release"], report["gpus"]) == ("520.61.05", [])
    assert "upgrade the NVIDIA driver" in report["driver"]["fix"]


def test_info_names_each_runtime_that_the_driver_is_too_old_for(use_driver, cuda13_wheels):
    use_driver("old")
    report, runtimes = read_machine_report()
    assert (report["driver"]["release"], report["gpus"][0]["sm"]) == ("535.104.05", 86)
    assert "pip install tensorrt-rtx-cu12" in runtimes["TensorRT-RTX"]["fix"]
    for name in ("TensorRT-RTX", "ONNX Runtime, CUDA", "PyTorch, CUDA", "GPU kernels"):
        assert (runtimes[name]["status"], bool(runtimes[name]["cause"] and runtimes[name]["fix"])) == ("fails", True)
