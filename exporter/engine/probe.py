"""Testing that a TensorRT starts. A mismatched driver can crash it, so the test runs in a child process."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from exporter.errors import SetupError
from exporter.system.cuda_packages import (
    LABELS,
    check_driver_version,
    get_install_command,
    get_reinstall_command,
    get_tensorrt_cuda_version,
)
from exporter.system.gpu import Gpu
from exporter.system.isolation import ChildProcessFailure, call_in_subprocess

PROBE_TIMEOUT = 120
"""In seconds."""


@dataclass(frozen=True)
class ProbeResult:
    version: str
    runs_portable_plan: bool = True
    """For TensorRT-RTX: False if the GPU needs a plan for its own compute capability."""


def is_installed(package: str) -> bool:
    return find_spec(package.replace("-", "_")) is not None


def probe_tensorrt(package: str, gpu: Gpu | None) -> ProbeResult:
    """Start `package`, "tensorrt" or "tensorrt-rtx", on `gpu`. Raise `SetupError` if that fails."""
    if not is_installed(package):
        raise SetupError(f"{LABELS[package]} is not installed", get_install_command(package, gpu))
    if gpu:
        check_driver_version(package, get_tensorrt_cuda_version(package), gpu)
    try:
        return call_in_subprocess(
            _start_tensorrt, package, gpu, environment=make_environment(gpu), timeout=PROBE_TIMEOUT
        )
    except ChildProcessFailure as error:
        raise SetupError(f"{LABELS[package]} does not start ({error})", get_reinstall_command(package, gpu)) from error


def make_environment(gpu: Gpu | None) -> dict[str, str]:
    """Return the environment for a process that must see only `gpu`."""
    if gpu is None:
        return dict(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {**os.environ, "CUDA_VISIBLE_DEVICES": visible.split(",")[gpu.index] if visible else str(gpu.index)}


def _start_tensorrt(package: str, gpu: Gpu | None) -> ProbeResult:
    from exporter.system.tensorrt_library import load_library

    library = load_library(package)
    try:
        builder = library.trt.Builder(library.logger)
    except TypeError as error:  # the bindings' "factory function returned nullptr"
        raise RuntimeError(library.pop_errors()) from error
    if package == "tensorrt" or gpu is None:
        return ProbeResult(library.trt.__version__)
    for portable in (True, False):
        library.pop_errors()
        if _can_load_plan(library, builder, portable):
            return ProbeResult(library.trt.__version__, portable)
    raise SetupError(
        f"TensorRT-RTX {library.trt.__version__} does not run on the {gpu.name} ({library.pop_errors()})",
        get_install_command("tensorrt", gpu),
    )


def _can_load_plan(library: Any, builder: Any, portable: bool) -> bool:
    """Build a one-convolution plan with TensorRT-RTX, and compile it for the GPU."""
    from exporter.graph.smoke_model import make_smoke_model

    trt, model = library.trt, make_smoke_model()
    network, config = builder.create_network(), builder.create_builder_config()
    parser = trt.OnnxParser(network, library.logger)
    parser.parse(model)
    if not portable:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    plan, runtime = builder.build_serialized_network(network, config), trt.Runtime(library.logger)
    engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
    return engine is not None and engine.create_execution_context() is not None
