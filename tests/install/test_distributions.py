"""Both distributions, built offline from the files that .dockerignore admits."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def build_distribution(project_directory, target, output_directory):
    arguments = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", output_directory]
    subprocess.run(arguments, cwd=project_directory, check=True, timeout=120)
    (path,) = output_directory.iterdir()
    return path


def read_metadata(wheel):
    (distribution,) = distributions(path=[str(wheel)])
    return distribution


def read_package_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def get_extra_requirements(wheel, extra):
    return {line.partition(";")[0] for line in read_metadata(wheel).requires if f"extra == '{extra}'" in line}


@pytest.fixture(scope="module")
def docker_context(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docker context")
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, directory / name)
    return directory


@pytest.fixture(scope="module")
def full_wheel(docker_context, tmp_path_factory):
    return build_distribution(docker_context, "wheel", tmp_path_factory.mktemp("full"))


@pytest.fixture(scope="module")
def runtime_wheel(docker_context, tmp_path_factory):
    return build_distribution(docker_context / "runtime", "wheel", tmp_path_factory.mktemp("runtime"))


def test_both_wheels_have_the_same_files_scripts_and_version(full_wheel, runtime_wheel):
    files = read_package_files(runtime_wheel)
    assert {"calib/__init__.py", "exporter/cli/run.py", "trt_plugins/ptx/suppress.ptx"} <= files.keys()
    assert files == read_package_files(full_wheel)
    full, runtime = read_metadata(full_wheel), read_metadata(runtime_wheel)
    assert runtime.read_text("entry_points.txt") == full.read_text("entry_points.txt")
    assert runtime.read_text("extra_metadata/LICENSE") == (ROOT / "LICENSE").read_text()
    for field in ("Version", "Requires-Python", "License-Expression"):
        assert runtime.metadata[field] == full.metadata[field]


def test_runtime_requirements_lack_only_torch_and_the_dev_extra(full_wheel, runtime_wheel):
    full, runtime = set(read_metadata(full_wheel).requires), set(read_metadata(runtime_wheel).requires)
    assert runtime < full
    assert {Requirement(line).name for line in full - runtime if "extra == 'dev'" not in line} == {"torch"}
    assert not [line for line in runtime if Requirement(line).name == "torch" or "extra == 'dev'" in line]


def test_runtime_sdist_builds_the_same_wheel(docker_context, runtime_wheel, tmp_path):
    sdist = build_distribution(docker_context / "runtime", "sdist", tmp_path / "sdist")
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "unpacked")
    (project_directory,) = (tmp_path / "unpacked").iterdir()
    wheel = build_distribution(project_directory, "wheel", tmp_path / "wheel")
    assert read_package_files(wheel) == read_package_files(runtime_wheel)
    assert read_metadata(wheel).requires == read_metadata(runtime_wheel).requires
    assert read_metadata(wheel).read_text("entry_points.txt") == read_metadata(runtime_wheel).read_text(
        "entry_points.txt"
    )


@pytest.mark.parametrize("extra", ["tensorrt-cu12", "tensorrt-rtx-cu12"])
def test_cuda12_tensorrt_extras_include_cuda12(full_wheel, extra):
    cuda12, requirements = get_extra_requirements(full_wheel, "cuda12"), get_extra_requirements(full_wheel, extra)
    assert cuda12 < requirements
    assert [Requirement(line).name for line in requirements - cuda12] == [extra]


def test_dev_extra_includes_the_default_extra_of_make_run(full_wheel):
    assert set() < get_extra_requirements(full_wheel, "tensorrt-rtx") < get_extra_requirements(full_wheel, "dev")


def test_install_script_passes_its_arguments_to_pip(docker_context, tmp_path):
    stub = tmp_path / "python3"
    stub.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    stub.chmod(0o755)
    arguments = [docker_context / "scripts/install-without-torch.sh", "cuda-bindings<13", "tensorrt == 10.9"]
    output = subprocess.check_output(arguments, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, text=True).splitlines()
    assert output[:3] + output[4:] == ["-m", "pip", "install", *arguments[1:]]
    assert Path(output[3]).samefile(docker_context / "runtime")
