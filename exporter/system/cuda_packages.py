"""Which CUDA each GPU package is built for, and the pip command that installs the build for this driver."""

import sys
from importlib import metadata

from exporter.errors import SetupError
from exporter.system.gpu import Gpu, query_driver_release

LABELS = {
    "tensorrt": "TensorRT",
    "tensorrt-rtx": "TensorRT-RTX",
    "onnxruntime-gpu": "ONNX Runtime",
    "torch": "PyTorch",
    "cuda-bindings": "cuda-bindings",
}
CUDA12_REQUIREMENTS = {
    "tensorrt": "tensorrt-cu12",
    "tensorrt-rtx": "tensorrt-rtx-cu12",
    "onnxruntime-gpu": '"onnxruntime-gpu[cuda,cudnn]<1.27"',
    "torch": '"torch<2.11"',
    "cuda-bindings": '"cuda-bindings<13"',
}
_NEW_ENVIRONMENT = 'pip install ".[cuda12]", from a clone of yolo-export into a new environment'
"""cuDNN's wheels for CUDA 12 and 13 overwrite each other's files."""
_MIN_DRIVER_RELEASES = {12: 535, 13: 580}
"""By CUDA major version."""


def get_install_command(package: str, gpu: Gpu | None) -> str:
    if not _needs_cuda12(package, gpu):
        return 'pip install "onnxruntime-gpu[cuda,cudnn]"' if package == "onnxruntime-gpu" else f"pip install {package}"
    if package in ("onnxruntime-gpu", "torch") and get_installed_version("nvidia-cudnn-cu13"):
        return _NEW_ENVIRONMENT
    return f"pip install {CUDA12_REQUIREMENTS[package]}"


def get_reinstall_command(package: str, gpu: Gpu | None) -> str:
    """Return a command that removes the installed build first, since a package's builds share file names."""
    candidates = [package, *(f"{package}-cu{major}{part}" for major in (12, 13) for part in ("", "-libs", "-bindings"))]
    if package == "onnxruntime-gpu":
        candidates.append("onnxruntime")
    installed = [name for name in candidates if get_installed_version(name)]
    command = get_install_command(package, gpu)
    return (
        f"pip uninstall -y {' '.join(installed)} && {command}" if installed and command != _NEW_ENVIRONMENT else command
    )


def _needs_cuda12(package: str, gpu: Gpu | None) -> bool:
    if package == "onnxruntime-gpu" and sys.version_info[:2] == (3, 10):  # which has no wheel for CUDA 13
        return True
    return bool(gpu and gpu.cuda_version and gpu.cuda_version[0] == 12)


def get_installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def get_tensorrt_cuda_version(package: str) -> str | None:
    """Return the CUDA major version of its wheels, or None for a system package such as JetPack's."""
    return next((major for major in ("12", "13") if get_installed_version(f"{package}-cu{major}-bindings")), None)


def check_driver_version(package: str, cuda_version: str | None, gpu: Gpu) -> None:
    """Raise `SetupError` if the driver of `gpu` is too old for `package`, which is built for `cuda_version`."""
    required = int(cuda_version.partition(".")[0]) if cuda_version else 0
    if gpu.cuda_version is None or gpu.cuda_version[0] >= required:
        return
    driver = " ".join(filter(None, ["NVIDIA driver", query_driver_release()]))
    release = f" (driver {_MIN_DRIVER_RELEASES[required]} or later)" if required in _MIN_DRIVER_RELEASES else ""
    raise SetupError(
        f"{LABELS.get(package, package)}'s installed build needs CUDA {required}{release}, and this machine's "
        f"{driver} supports CUDA {gpu.cuda_version[0]}.{gpu.cuda_version[1]}",
        get_reinstall_command(package, gpu) if gpu.cuda_version[0] == 12 else "upgrade the NVIDIA driver",
    )
