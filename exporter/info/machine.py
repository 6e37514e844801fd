"""The driver, the GPUs, and whether each runtime starts."""

import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Literal

from exporter import __version__
from exporter.engine.probe import PROBE_TIMEOUT, probe_tensorrt
from exporter.errors import ExporterError, SetupError
from exporter.info import probes
from exporter.system.cuda_packages import LABELS, get_install_command, get_installed_version, get_reinstall_command
from exporter.system.gpu import Driver, Gpu, query_driver, query_driver_release
from exporter.system.isolation import ChildProcessFailure, call_in_subprocess


@dataclass(frozen=True)
class DriverReport:
    release: str | None
    cuda_version: str | None
    """The newest CUDA that it supports."""
    cause: str | None
    """Why it gives no GPU, or None if it does."""
    fix: str | None


@dataclass(frozen=True)
class RuntimeReport:
    name: str
    version: str | None
    status: Literal["starts", "fails", "not installed", "needs a GPU"]
    details: str | None = None
    cause: str | None = None
    fix: str | None = None


@dataclass(frozen=True)
class MachineReport:
    version: str
    python: str
    platform: str
    driver: DriverReport
    gpus: tuple[Gpu, ...]
    runtimes: tuple[RuntimeReport, ...]


@dataclass(frozen=True)
class _Runtime:
    name: str
    module: str
    distributions: tuple[str, ...]
    """The first that is installed gives the version."""
    start: Callable[[], str] | None
    """None if it needs a GPU and there is none."""
    install_command: str
    reinstall_command: str


def describe_machine() -> MachineReport:
    """Start each runtime, on the first GPU where it uses one. A failure is reported, never raised."""
    driver, release = query_driver_safely()
    gpu = driver.gpus[0] if driver.gpus else None
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        runtimes = tuple(pool.map(partial(_check_runtime, driver=driver), _list_runtimes(gpu)))
    cuda_version = ".".join(map(str, driver.cuda_version)) if driver.cuda_version else None
    cause, fix = (driver.error.cause, driver.error.fix) if driver.error else (None, None)
    report = DriverReport(release, cuda_version, cause, fix)
    return MachineReport(__version__, platform.python_version(), platform.platform(), report, driver.gpus, runtimes)


def query_driver_safely() -> tuple[Driver, str | None]:
    """Return the driver and its release, queried in a child process."""
    try:
        return call_in_subprocess(_query_driver, timeout=PROBE_TIMEOUT)
    except ChildProcessFailure as error:
        return Driver(True, error=SetupError(f"the driver's library {error}", "reinstall the NVIDIA driver")), None


def _query_driver() -> tuple[Driver, str | None]:
    return query_driver(), query_driver_release()


def _list_runtimes(gpu: Gpu | None) -> list[_Runtime]:
    def on_cpu(probe: Callable[[], str]) -> Callable[[], str]:
        return partial(call_in_subprocess, probe, timeout=PROBE_TIMEOUT)

    def on_gpu(probe: Callable[[Gpu], str]) -> Callable[[], str] | None:
        return partial(call_in_subprocess, probe, gpu, timeout=PROBE_TIMEOUT) if gpu else None

    def get_commands(package: str) -> tuple[str, str]:
        if package in LABELS:
            return get_install_command(package, gpu), get_reinstall_command(package, gpu)
        return f"pip install {package}", f"pip install --force-reinstall {package}"

    def list_tensorrt(package: str, start: Callable[[], str] | None) -> _Runtime:
        distributions = (package, f"{package}-cu12", f"{package}-cu13")
        return _Runtime(LABELS[package], package.replace("-", "_"), distributions, start, *get_commands(package))

    ort = "onnxruntime", ("onnxruntime-gpu", "onnxruntime")
    ort_package = "onnxruntime-gpu" if gpu or get_installed_version("onnxruntime-gpu") else "onnxruntime"
    torch = "torch", ("torch",)
    core = get_commands("numpy opencv-python-headless onnx")
    return [
        _Runtime("Core libraries", "numpy", (), on_cpu(probes.import_dependencies), *core),
        list_tensorrt("tensorrt", partial(_start_tensorrt, "tensorrt", gpu) if gpu else None),
        list_tensorrt("tensorrt-rtx", partial(_start_tensorrt, "tensorrt-rtx", gpu)),
        _Runtime(
            "GPU kernels", "cuda", ("cuda-bindings",), on_gpu(probes.load_kernels), *get_commands("cuda-bindings")
        ),
        _Runtime("ONNX Runtime, CPU", *ort, on_cpu(probes.start_onnxruntime), *get_commands(ort_package)),
        _Runtime("ONNX Runtime, CUDA", *ort, on_gpu(probes.start_onnxruntime_cuda), *get_commands(ort_package)),
        _Runtime("OpenVINO", "openvino", ("openvino",), on_cpu(probes.start_openvino), *get_commands("openvino")),
        _Runtime("PyTorch, CPU", *torch, on_cpu(probes.start_torch), *get_commands("torch")),
        _Runtime("PyTorch, CUDA", *torch, on_gpu(probes.start_torch_cuda), *get_commands("torch")),
    ]


def _start_tensorrt(package: str, gpu: Gpu | None) -> str:
    result = probe_tensorrt(package, gpu)
    if gpu is None:
        return "builds engines, and needs a GPU to run them"
    return f"builds engines for the {gpu.name}" + ("" if result.runs_portable_plan else "; portable plans do not load")


def _check_runtime(runtime: _Runtime, driver: Driver) -> RuntimeReport:
    if find_spec(runtime.module) is None:
        return RuntimeReport(runtime.name, None, "not installed", fix=runtime.install_command)
    report = partial(
        RuntimeReport, runtime.name, next(filter(None, map(get_installed_version, runtime.distributions)), None)
    )
    if runtime.start is None:
        assert driver.error
        return report("needs a GPU", cause=driver.error.cause, fix=driver.error.fix)
    try:
        return report("starts", runtime.start())
    except SetupError as error:
        return report("fails", cause=error.cause, fix=error.fix)
    except ExporterError as error:
        return report("fails", cause=str(error), fix=runtime.reinstall_command)
