"""The container's files. No image is built: the Dockerfile's RUN instruction runs in sh, with stub installers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.checks import run_command
from tests.support.serving import write_engine_bundle, write_executable

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

CUDA_12 = ["cuda-bindings==12.*", "onnxruntime-gpu==1.23.2; platform_machine == 'x86_64'"]
CUDA_13 = ["cuda-bindings==13.*"]


def run_installation(bundle_directory, stub_directory, has_bindings=False, **environment):
    """Execute the RUN instruction. Its standard output lists the arguments of install-without-torch.sh."""
    write_executable(stub_directory / "scripts/install-without-torch.sh", '#!/bin/sh\nprintf "%s\\n" "$@"')
    write_executable(stub_directory / "python3", f'#!/bin/sh\n[ "$1" = -m ] || exit {int(not has_bindings)}')
    write_executable(stub_directory / "install", "#!/bin/sh")
    dockerfile = (bundle_directory / "Dockerfile").read_text().replace("\\\n", "")
    ((mount_target, script),) = re.findall(r"^RUN --mount=\S+target=(\S+) (.*)", dockerfile, re.MULTILINE)
    arguments = ["/bin/sh", "-c", script.replace(mount_target, str(stub_directory))]
    return subprocess.run(arguments, env={"PATH": str(stub_directory), **environment}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("builder", "version", "form", "cuda_version", "has_bindings", "expected"),
    [
        ("tensorrt", "11.4.0.106", "python", "13.3.0.035", False, [*CUDA_13, "tensorrt-cu13"]),
        ("tensorrt", "10.3.0.30", "python", "12.8.1.012", False, [*CUDA_12, "tensorrt-cu12"]),
        ("tensorrt", "10.14.1.48.post1", "python", "13.1.0", False, [*CUDA_13, "tensorrt-cu13"]),
        ("tensorrt-rtx", "1.7.1.116", "python", "12.9.1", False, [*CUDA_12, "tensorrt-rtx-cu12"]),
        ("tensorrt", "10.3.0.30", "python", "12.6.2", True, CUDA_12),
        ("tensorrt", "11.4.0.106", "ensemble", "13.3.0.035", False, CUDA_13),
    ],
)
def test_requirements_depend_on_base_image_not_export_tensorrt_version(
    export_directory, tmp_path, builder, version, form, cuda_version, has_bindings, expected
):
    bundle_directory = write_engine_bundle(
        export_directory / "demo.onnx", tmp_path, builder=builder, builder_version=version
    )
    result = run_installation(bundle_directory, tmp_path, has_bindings, FORM=form, CUDA_VERSION=cuda_version)
    assert (result.returncode, result.stdout.splitlines()) == (0, expected)


def test_bundle_without_engine_installs_no_tensorrt(export_directory, tmp_path):
    result = run_installation(export_directory / "demo-triton", tmp_path, FORM="python", CUDA_VERSION="13.3.0")
    assert (result.returncode, result.stdout.splitlines()) == (0, CUDA_13)


def test_missing_cuda_version_fails_build(export_directory, tmp_path):
    result = run_installation(export_directory / "demo-triton", tmp_path, FORM="python")
    assert result.returncode and "must set CUDA_VERSION" in result.stderr


def test_compose_passes_all_dockerfile_build_arguments(export_directory):
    dockerfile = (export_directory / "demo-triton/Dockerfile").read_text()
    service = yaml.safe_load((export_directory / "demo-triton/compose.yaml").read_text())["services"]["triton"]
    assert set(service["build"]["args"]) == set(re.findall(r"^ARG (\w+)", dockerfile, re.MULTILINE))
    assert service["build"]["args"]["TRITON_RELEASE"] is None  # Compose reads such an argument from the environment


def test_rebuild_has_writable_cache_and_30_minute_startup_timeout(export_directory):
    directory = export_directory / "demo-triton"
    cache_directory = re.search(r"XDG_CACHE_HOME=(\S+)", (directory / "Dockerfile").read_text())[1]
    service = yaml.safe_load((directory / "compose.yaml").read_text())["services"]["triton"]
    assert service["volumes"] == [f"cache:{cache_directory}"] and service["healthcheck"]["start_period"] == "30m"
    deployment = next(yaml.safe_load_all((directory / "kubernetes.yaml").read_text()))["spec"]
    (container,) = deployment["template"]["spec"]["containers"]
    assert any(Path(cache_directory).is_relative_to(mount["mountPath"]) for mount in container["volumeMounts"])
    probe = container["startupProbe"]
    assert 30 * 60 <= probe["periodSeconds"] * probe["failureThreshold"] < deployment["progressDeadlineSeconds"]


def test_container_command_starts_tritonserver_without_engine(export_directory, tmp_path):
    write_executable(tmp_path / "tritonserver", '#!/bin/sh\nprintf "%s\\n" "$@"')
    repository = export_directory / "demo-triton/python"
    dockerfile = (export_directory / "demo-triton/Dockerfile").read_text().replace("=/models", f"={repository}")
    _, *arguments = json.loads(dockerfile.rpartition("\nCMD ")[2])
    result = run_command("python", *arguments, env=os.environ | {"PATH": str(tmp_path)})
    assert result.stdout.splitlines() == [f"--model-repository={repository}", "--disable-auto-complete-config"]


@pytest.mark.skipif(not Path(sys.executable).with_name("hadolint").exists(), reason="needs hadolint")
def test_dockerfile_passes_hadolint(export_directory, tmp_path):
    for directory in (export_directory / "demo-triton", write_engine_bundle(export_directory / "demo.onnx", tmp_path)):
        result = run_command("hadolint", directory / "Dockerfile")
        assert result.returncode == 0, result.stdout
