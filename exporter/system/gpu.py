"""The NVIDIA driver and its GPUs, queried without loading a framework."""

import ctypes
import logging
import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from exporter.errors import InputError, SetupError

AMPERE_SM = 80
_JETSON_SMS = {72, 87, 101, 110}
_MAX_NAME_BYTES = 256
_INSTALL_DRIVER = "install the NVIDIA driver, 580 or later; in Docker, add --gpus all"
_REBOOT = "reboot; if that does not help, reinstall the NVIDIA driver"
_DRIVER_ERRORS = {
    34: ("the CUDA toolkit's stub library was loaded", "remove the stubs directory from LD_LIBRARY_PATH"),
    100: ("the driver shows no GPU", "check nvidia-smi and CUDA_VISIBLE_DEVICES; in Docker, add --gpus all"),
    802: ("the system is not initialized", "sudo systemctl start nvidia-fabricmanager"),
    803: ("the library and the kernel module are from different driver releases", _REBOOT),
    804: ("this GPU does not support forward compatibility", "remove cuda-compat from the library path"),
}
"""Cause and fix by CUresult."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    sm: int
    """Compute capability without the dot: 86 is 8.6."""
    cuda_version: tuple[int, int] | None = None
    """The newest CUDA that its driver supports."""

    @property
    def supports_hardware_compatibility(self) -> bool:
        """Whether TensorRT builds and loads AMPERE_PLUS plans on it."""
        return self.sm >= AMPERE_SM and self.sm not in _JETSON_SMS


@dataclass(frozen=True)
class Driver:
    installed: bool
    cuda_version: tuple[int, int] | None = None
    gpus: tuple[Gpu, ...] = ()
    error: SetupError | None = None
    """Set if and only if `gpus` is empty."""


def query_driver() -> Driver:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        ctypes.CDLL(name)  # first, so that a machine without a driver does not spend 0.1 s importing the bindings
    except OSError as error:
        if isinstance(error, FileNotFoundError) or "no such file" in str(error).lower():
            return Driver(False, error=SetupError(f"no NVIDIA driver is installed ({name})", _INSTALL_DRIVER))
        return Driver(True, error=SetupError(f"{name} cannot be loaded ({error})", "reinstall the NVIDIA driver"))
    cuda_version = None
    try:
        version = _query_driver_api("cuDriverGetVersion")
        cuda_version = version // 1000, version % 1000 // 10
        _query_driver_api("cuInit", 0)
        if not (count := _query_driver_api("cuDeviceGetCount")):
            raise SetupError(*_DRIVER_ERRORS[100])
        return Driver(True, cuda_version, tuple(_query_gpu(index, cuda_version) for index in range(count)))
    except SetupError as error:
        return Driver(True, cuda_version, error=error)


def import_driver_api() -> Any:
    """Return the `cuda.bindings.driver` module, or raise `SetupError`."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        fix = "pip install --force-reinstall cuda-bindings"
        raise SetupError(f"cuda-bindings cannot be imported ({error})", fix) from error
    return driver


def call_driver_api(api: Any, function: str, *arguments: object) -> tuple[Any, Any]:
    """Return the status and the result, if any, of `function` in the module `api`."""
    try:
        status, *values = getattr(api, function)(*arguments)
    except RuntimeError as error:  # the library lacks the function, as any driver for CUDA 11 does
        fix = "upgrade the NVIDIA driver to 580 or later, or reinstall it"
        raise SetupError(f"the NVIDIA driver cannot be called ({error})", fix) from error
    return status, values[0] if values else None


def query_driver_release() -> str | None:
    """Return the driver's release, such as 535.104.05, or None without NVML, as on a Jetson."""
    release = ctypes.create_string_buffer(80)
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return None
    failed = nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(release, len(release))
    nvml.nvmlShutdown()
    return None if failed else release.value.decode()


def find_gpu(index: int = 0) -> Gpu | None:
    return next((gpu for gpu in query_driver().gpus if gpu.index == index), None)


def choose_gpu(device: str | None) -> Gpu | None:
    """Return the GPU that `--device` names. Without `device`, that is the first one, if the driver works."""
    if device and device.lower() == "cpu":
        return None
    match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", (device or "cuda").lower())
    if not match:
        raise InputError(f"unknown device {device!r}: use cpu, or one GPU's number such as 0")
    driver, index = query_driver(), int(match[1] or 0)
    if index < len(driver.gpus):
        return driver.gpus[index]
    if device:
        cause = driver.error or f"the last GPU has index {len(driver.gpus) - 1}"
        raise InputError(f"device {device} cannot be used: {cause}. Leave --device out, or use cpu")
    if driver.installed:
        _warn_once(f"Not using a GPU: {driver.error}")
    return None


def explain_missing_gpu(device: str | None) -> str:
    """Return the reason that `choose_gpu(device)` gave None."""
    return "--device is cpu" if device else str(query_driver().error)


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


def _query_gpu(index: int, cuda_version: tuple[int, int] | None) -> Gpu:
    device, attributes = _query_driver_api("cuDeviceGet", index), import_driver_api().CUdevice_attribute
    major = _query_driver_api("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _query_driver_api("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = _query_driver_api("cuDeviceGetName", _MAX_NAME_BYTES, device).partition(b"\0")[0].decode()
    return Gpu(index, name, major * 10 + minor, cuda_version)


def _query_driver_api(function: str, *arguments: object) -> Any:
    status, result = call_driver_api(import_driver_api(), function, *arguments)
    if status:
        cause, fix = _DRIVER_ERRORS.get(status, ("the driver does not start", _REBOOT))
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        setting = "" if visible_devices is None else f", CUDA_VISIBLE_DEVICES={visible_devices!r}"
        raise SetupError(f"{cause} ({function} returned CUDA error {int(status)}{setting})", fix)
    return result
