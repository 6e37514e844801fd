import hashlib
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import onnx
import pytest

from exporter.demo import WEIGHTS, get_exported_demo
from exporter.export import export
from exporter.graph.core import Graph
from exporter.info import describe_model
from exporter.info.model import TensorReport
from exporter.parity.job import check_parity
from exporter.system.gpu import find_gpu
from tests.support.checks import read_directory, run_command

STORED = Path(__file__).parents[1] / "fixtures" / "manifest-1"


@pytest.fixture
def shadow_modules(tmp_path_factory, monkeypatch):
    """Puts modules with the given source in front of the installed ones, for the commands that a test starts."""

    def write(**sources):
        directory = tmp_path_factory.mktemp("modules")
        for name, source in sources.items():
            (directory / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")])))

    return write


def test_broken_and_absent_libraries_each_get_a_cause_and_a_fix(shadow_modules):
    shadow_modules(
        onnxruntime="import os; print('noise'); os.abort()",
        torch="raise OSError('libcudnn.so.9: cannot open shared object file')",
        tensorrt_rtx="raise ImportError('undefined symbol')",
        cv2="raise ImportError('libGL.so.1')",
        sitecustomize="import sys; sys.modules['openvino'] = None",
    )
    result = run_command("yolo-info", "--json")
    runtimes = {runtime["name"]: runtime for runtime in json.loads(result.stdout)["runtimes"]}
    causes = {
        "ONNX Runtime, CPU": "SIGABRT",
        "PyTorch, CPU": "libcudnn",
        "TensorRT-RTX": "undefined symbol",
        "Core libraries": "libGL",
    }
    for name, cause in causes.items():
        assert (runtimes[name]["status"], cause in runtimes[name]["cause"]) == ("fails", True)
        assert "pip install" in runtimes[name]["fix"]
    assert (runtimes["OpenVINO"]["status"], runtimes["OpenVINO"]["fix"]) == ("not installed", "pip install openvino")
    text = run_command("yolo-info")
    assert (result.returncode, text.returncode, "Fix: pip install openvino" in text.stdout) == (0, 0, True)


def test_checkpoint_and_its_export_are_described_alike(demo_onnx):
    checkpoint, exported = describe_model(WEIGHTS), describe_model(demo_onnx)
    for report in (checkpoint, exported):
        assert (report.task, len(report.names), report.precision, report.can_run) == ("detect", 3, "fp32", True)
        assert report.inputs == (TensorReport("images", "float32", (1, 3, 160, 160)),)
        assert report.outputs == (TensorReport("output0", "float32", (1, 1575, 8)),)
    assert checkpoint.sha256[:12] in exported.provenance[0]
    assert (checkpoint.verification, "against PyTorch" in exported.verification[0]) == ((), True)


def test_engine_is_described_from_its_manifest_without_being_loaded(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    engine = export(WEIGHTS, fp16=True, dynamic=True, output_dir=tmp_path).engine
    report = describe_model(engine)
    assert (report.inputs[0].shape, report.outputs[0].shape) == ((None, 3, None, None), (None, None, 8))
    assert (report.precision, report.can_run) == ("fp16", find_gpu() is not None)
    assert ("built only" in report.verification[-1]) == (find_gpu() is None)
    Path(f"{engine}.json").unlink()
    assert (describe_model(engine).task, "is missing" in run_command("yolo-info", engine).stdout) == (None, True)


def test_format_1_export_is_described():
    assert "3: cat, dog, bird" in run_command("yolo-info", STORED / "tiny.onnx").stdout


def test_another_tools_file_is_unverified_and_its_names_stay_text(demo_onnx, tmp_path):
    model = Graph.from_model(onnx.load(demo_onnx)).to_model()
    onnx.helper.set_model_props(model, {"names": repr(["a\nVerified   yes", "\x1b[2J", "café"])})
    onnx.save(model, tmp_path / "other.onnx")
    lines = run_command("yolo-info", tmp_path / "other.onnx").stdout.splitlines()
    assert [line.split(maxsplit=1)[1] for line in lines if line.startswith("Verified")] == ["nothing recorded"]
    assert lines[2].endswith(r"3: a\nVerified   yes, \x1b[2J, café")


def test_model_is_described_even_if_its_runtime_crashes(demo_onnx, shadow_modules):
    shadow_modules(onnxruntime="import os; os.abort()")
    report = describe_model(demo_onnx)
    assert (report.task, report.can_run, report.cause) == ("detect", False, "crashed with SIGABRT")


def test_code_that_a_checkpoint_names_is_not_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"model": Payload()}, protocol=2))
    result = run_command("yolo-info", tmp_path / "model.pt")
    assert (result.returncode, "mkdir" in result.stderr, (tmp_path / "executed").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["missing.onnx", "empty.onnx", "empty.engine", "empty.pt", "empty.txt"])
def test_unusable_file_exits_2_with_one_line(name, tmp_path):
    if name.startswith("empty"):
        (tmp_path / name).touch()
    result = run_command("yolo-info", tmp_path / name, "--json")
    assert (result.returncode, result.stdout, result.stderr.count("\n"), name in result.stderr) == (2, "", 1, True)


@pytest.mark.slow
def test_self_test_passes_in_one_table_and_leaves_no_file():
    result = run_command("yolo-info", "--self-test")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines()]
    assert (result.returncode, {len(row) for row in rows}) == (0, {3})
    results = {name: outcome for name, outcome, _ in rows}
    for step in ("export", "run ONNX", "gate ONNX"):
        assert all(results[f"{precision}: {step}"].startswith("passed") for precision in ("FP16", "INT8"))
    assert (read_directory(Path.cwd()), read_directory(Path(os.environ["XDG_CACHE_HOME"]))) == ({}, {})


@pytest.mark.slow
def test_without_torch_the_self_test_uses_the_packaged_exports_and_reports_a_crash(shadow_modules):
    shadow_modules(sitecustomize="import sys; sys.modules['torch'] = None", openvino="import os; os.abort()")
    result = run_command("yolo-info", "--self-test", "--json", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    steps = {step["name"]: step for step in json.loads(result.stdout)["steps"]}
    assert [steps[f"FP16: {step}"]["status"] for step in ("export", "run ONNX", "gate ONNX")] == [
        "skipped",
        "passed",
        "skipped",
    ]
    assert (result.returncode, steps["INT8: run ONNX"]["status"]) == (1, "failed")
    assert "SIGABRT" in steps["INT8: run ONNX"]["details"]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_packaged_exports_are_of_the_demo_checkpoint(precision, shapes, tmp_path):
    path = shutil.copy(get_exported_demo(precision), tmp_path)
    manifest = describe_model(path).manifest
    assert (manifest["precision"], manifest["checkpoint"]["sha256"]) == (
        precision,
        hashlib.sha256(WEIGHTS.read_bytes()).hexdigest(),
    )
    assert check_parity(WEIGHTS, path, source=shapes.parent / "images/val").passed
