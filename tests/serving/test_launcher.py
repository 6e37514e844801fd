"""The launcher, with a stub trtexec, a stub TensorRT runtime, and the real TensorRT-RTX builder. No plan runs."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from exporter.core.manifest import Profile
from exporter.demo import WEIGHTS
from exporter.errors import ExporterError, InputError
from exporter.export import export
from exporter.runtime import Detector
from exporter.runtime.gpu.engine_file import open_engine
from exporter.serving import launcher, plan_builders
from exporter.serving.launcher import prepare_repository
from exporter.system.cache import get_cache_directory
from exporter.system.gpu import Gpu
from tests.support.checks import assert_same_detections, read_directory, run_command
from tests.support.serving import use_python_backend, write_engine_bundle, write_executable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton's container runs Linux")

LAUNCHER = ["-m", "exporter.serving.launcher"]
NETWORK_PLAN = "demo_network/1/model.plan"


@pytest.fixture(scope="module")
def onnx_paths(export_directory, tmp_path_factory):
    dynamic_path = export(WEIGHTS, include=["onnx"], dynamic=True, output_dir=tmp_path_factory.mktemp("dynamic")).onnx
    return {"static": export_directory / "demo.onnx", "dynamic": dynamic_path}


@pytest.fixture(autouse=True)
def stub_directory(tmp_path, monkeypatch):
    """An image with TensorRT 11.1, whose tritonserver prints its arguments."""
    directory = tmp_path / "bin"
    write_executable(
        directory / "trtexec", f"#!{sys.executable}\n{Path(__file__).with_name('stub_trtexec.py').read_text()}"
    )
    write_executable(directory / "tritonserver", '#!/bin/sh\nprintf "%s\\n" "$@"')
    monkeypatch.setenv("PATH", os.pathsep.join([str(directory), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("STUB_VERSION", "11.1")
    monkeypatch.setenv("STUB_LOG", str(tmp_path / "trtexec.log"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "trtexec.log").touch()
    return directory


@pytest.fixture
def write_ensemble(onnx_paths, tmp_path):
    def write_repository(version="11.4", shapes="static", **engine_fields):
        plan = f"{version}\n".encode() + onnx_paths[shapes].read_bytes()
        return str(write_engine_bundle(onnx_paths[shapes], tmp_path, plan, **engine_fields) / "ensemble")

    return write_repository


def read_builds():
    """Return the options of each trtexec call that built a plan."""
    calls = map(json.loads, Path(os.environ["STUB_LOG"]).read_text().splitlines())
    return [options for options in calls if "onnx" in options]


def read_plan_version(repository):
    return Path(repository, NETWORK_PLAN).read_bytes().partition(b"\n")[0].decode()


@pytest.mark.parametrize(
    ("version", "version_compatible", "expected"),
    [("11.1", False, "11.1"), ("10.3", True, "10.3"), ("10.3", False, "11.1"), ("11.4", True, "11.1")],
)
def test_ensemble_plan_is_rebuilt_only_if_loading_fails(write_ensemble, version, version_compatible, expected):
    repository = write_ensemble(version, version_compatible=version_compatible)
    prepared = prepare_repository(repository)
    assert read_plan_version(prepared) == expected
    assert (prepared == repository) == (not read_builds()) == (version == expected)


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_newer_tensorrt_plan_is_replaced_without_modifying_repository(write_ensemble, shapes):
    repository = write_ensemble("11.4", shapes)
    original = read_directory(Path(repository))
    result = run_command("python", *LAUNCHER, "--model-repository", repository, "--log-verbose", "1")
    assert result.returncode == 0 and "another version of TensorRT" in result.stderr, result.stderr
    repository_argument, *other_arguments = result.stdout.splitlines()
    prepared = read_directory(Path(repository_argument.removeprefix("--model-repository=")))
    assert other_arguments == ["--log-verbose", "1"] and read_directory(Path(repository)) == original
    assert prepared == original | {Path(NETWORK_PLAN): b"11.1" + original[Path(NETWORK_PLAN)].removeprefix(b"11.4")}
    (options,) = read_builds()
    assert {"stronglyTyped", "noTF32"} <= options.keys()
    expected = [f"images:{batch}x3x160x160" if shapes == "dynamic" else None for batch in (1, 1, 4)]
    assert [options.get(f"{name}Shapes") for name in ("min", "opt", "max")] == expected


def test_cached_plan_is_reused_until_tensorrt_or_model_changes(write_ensemble, monkeypatch):
    repository = write_ensemble()
    assert [read_plan_version(prepare_repository(repository)) for _ in range(2)] == ["11.1", "11.1"]
    assert len(read_builds()) == 1
    monkeypatch.setenv("STUB_VERSION", "11.2")
    assert read_plan_version(prepare_repository(repository)) == "11.2"
    with Path(repository, "demo_network/1/model.onnx").open("ab") as file:
        file.write(b"\x28\x02")  # ModelProto.model_version = 2
    prepare_repository(repository)
    assert len(read_builds()) == 3


def test_plan_is_rebuilt_with_unusable_cache(write_ensemble, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert read_plan_version(prepare_repository(write_ensemble())) == "11.1"


@pytest.mark.parametrize(
    ("gpu_count", "exported_flag", "expected"), [(1, True, None), (2, False, None), (2, True, "ampere+")]
)
def test_hardware_compatibility_is_kept_on_several_gpus(
    write_ensemble, monkeypatch, gpu_count, exported_flag, expected
):
    monkeypatch.setattr(launcher, "find_gpu", lambda index=0: Gpu(index, "A GPU", 86) if index < gpu_count else None)
    prepare_repository(write_ensemble(hardware_compatible=exported_flag))
    assert read_builds()[0].get("hardwareCompatibilityLevel") == expected


@pytest.mark.parametrize(
    ("fault", "message"), [("build", "out of memory"), ("scale", "probe output differs"), ("nan", "finite output")]
)
def test_failed_rebuild_starts_no_server_and_caches_nothing(write_ensemble, monkeypatch, fault, message):
    monkeypatch.setenv("STUB_FAULT", fault)
    result = run_command("python", *LAUNCHER, f"--model-repository={write_ensemble()}")
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr.rpartition("Error: ")[2]
    assert not read_directory(get_cache_directory() / "triton")


def test_sigterm_stops_build(write_ensemble, monkeypatch):
    monkeypatch.setenv("STUB_FAULT", "hang")
    with subprocess.Popen([sys.executable, *LAUNCHER, f"--model-repository={write_ensemble()}"]) as process:
        while process.poll() is None and not read_builds():
            time.sleep(0.05)
        process.terminate()
        assert process.wait(timeout=30) == 143


def test_trtexec_is_found_outside_path(write_ensemble, stub_directory, monkeypatch):
    repository = write_ensemble("11.1")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(plan_builders, "TRTEXEC_DIRECTORY", str(stub_directory))
    assert prepare_repository(repository) == repository
    (stub_directory / "trtexec").unlink()
    with pytest.raises(InputError, match="trtexec is neither on PATH"):
        prepare_repository(repository)


def test_stale_plans_are_ignored(write_ensemble, export_directory):
    bundle_directory = Path(write_ensemble()).parent
    shutil.copytree(export_directory / "demo-triton", bundle_directory, dirs_exist_ok=True)
    for repository in (str(bundle_directory / "python"), str(bundle_directory / "ensemble")):
        assert prepare_repository(repository) == repository


def test_tritonserver_serves_prepared_repository(write_ensemble, start_triton, local_detector, scenes):
    repository = write_ensemble(shapes="dynamic")
    prepared = Path(prepare_repository(repository))
    assert (prepared / "demo_nms/1/model.py").is_symlink()
    use_python_backend(prepared / "demo_network")
    with start_triton(prepared) as server:
        assert_same_detections(Detector(server.get_url("grpc", "demo"))(scenes[0]), local_detector(scenes[0]))


@pytest.mark.parametrize("builder", ["tensorrt", "tensorrt-rtx"])
def test_python_form_keeps_loadable_plan(export_directory, pretend_engine, tmp_path, builder):
    engine_file = open_engine(pretend_engine(export_directory / "demo.onnx", builder))
    fields = {"builder": builder, "builder_version": engine_file.record.builder_version}
    repository = str(
        write_engine_bundle(export_directory / "demo.onnx", tmp_path, engine_file.plan, **fields) / "python"
    )
    assert prepare_repository(repository) == repository


@pytest.mark.parametrize(
    ("engine_fields", "cause"),
    [
        ({}, "built with TensorRT 11.4.0.106"),
        ({"min_sm": 90}, "(SM 90)"),
        ({"builder": "tensorrt-rtx"}, "cannot load it"),
    ],
)
def test_python_form_rebuilds_unloadable_plan_once(
    export_directory, pretend_engine, stub_directory, tmp_path, capsys, engine_fields, cause
):
    rebuilt_path = pretend_engine(export_directory / "demo.onnx")
    script = f'#!/bin/sh\ncp "{rebuilt_path}" "{rebuilt_path}.json" "${{3#--output-dir=}}" && rm "$0"'
    write_executable(stub_directory / "yolo-export", script)
    repository = str(write_engine_bundle(export_directory / "demo.onnx", tmp_path, **engine_fields) / "python")
    for _ in range(2):
        plan_path = Path(prepare_repository(repository), "demo/1/model.engine")
        assert open_engine(plan_path).plan == rebuilt_path.read_bytes()
    log = capsys.readouterr().err
    assert cause in log and log.count("Building ") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "profile"),
    [("static", Profile(*[(1, 160, 160)] * 3)), ("dynamic", Profile((1, 96, 96), (2, 128, 160), (3, 192, 192)))],
)
def test_python_form_rebuilds_with_tensorrt_rtx(onnx_paths, tmp_path, shapes, profile):
    pytest.importorskip("tensorrt_rtx")
    repository = write_engine_bundle(onnx_paths[shapes], tmp_path, profile=profile) / "python"
    engine_file = open_engine(Path(prepare_repository(str(repository)), "demo/1/model.engine"))
    assert engine_file.record.profile == profile and len(engine_file.plan) > 10_000


def test_python_form_reports_export_error(export_directory, tmp_path):
    repository = write_engine_bundle(export_directory / "demo.onnx", tmp_path, nms_plugin=True) / "python"
    with pytest.raises(ExporterError, match=r"yolo-export exited with status 2:\nError: .*exported with no NMS"):
        prepare_repository(str(repository))
