from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from exporter.errors import SetupError
from exporter.system import cuda_packages
from exporter.system.cuda_packages import CUDA12_REQUIREMENTS, check_driver_version, get_reinstall_command
from exporter.system.gpu import Gpu

CUDA12_GPU = Gpu(0, "A10", 86, (12, 2))


@pytest.mark.parametrize("package", ["torch", "onnxruntime-gpu", "cuda-bindings"])
def test_advised_versions_are_those_of_the_cuda12_extra(package):
    extra = [Requirement(text) for text in requires("yolo-export") if "cuda12" in text]
    assert [item.specifier for item in extra if item.name == package] == [
        Requirement(CUDA12_REQUIREMENTS[package].strip('"')).specifier
    ]


@pytest.mark.parametrize(
    ("package", "installed", "expected"),
    [
        (
            "tensorrt",
            ["tensorrt", "tensorrt-cu13-libs"],
            "pip uninstall -y tensorrt tensorrt-cu13-libs && pip install tensorrt-cu12",
        ),
        ("torch", ["torch"], 'pip uninstall -y torch && pip install "torch<2.11"'),
        ("onnxruntime-gpu", ["onnxruntime-gpu", "nvidia-cudnn-cu13"], 'pip install ".[cuda12]", from a clone'),
    ],
)
def test_fix_never_installs_over_another_builds_files(monkeypatch, package, installed, expected):
    monkeypatch.setattr(cuda_packages, "get_installed_version", dict.fromkeys(installed, "1").get)
    assert get_reinstall_command(package, CUDA12_GPU).startswith(expected)


def test_only_a_newer_major_version_needs_a_newer_driver():
    check_driver_version("torch", "12.8", CUDA12_GPU)
    with pytest.raises(SetupError, match=r"installed build needs CUDA 13 \(driver 580 or later\).*supports CUDA 12\.2"):
        check_driver_version("torch", "13.0", CUDA12_GPU)
