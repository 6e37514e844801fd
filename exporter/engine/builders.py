"""Selection of the TensorRT package that builds an engine."""

from dataclasses import dataclass
from typing import Literal

from exporter.engine.options import EngineOptions
from exporter.engine.probe import is_installed, probe_tensorrt
from exporter.errors import InputError, SetupError
from exporter.system.gpu import Gpu, choose_gpu, explain_missing_gpu


class NoBuilderError(Exception):
    """No engine can be built. The message has one line for each TensorRT package."""


@dataclass(frozen=True)
class Builder:
    name: Literal["tensorrt", "tensorrt-rtx"]
    version: str
    gpu: Gpu | None
    runs_portable_plan: bool = True
    """For TensorRT-RTX: False if `gpu` needs a plan for its own compute capability."""

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt-rtx"


def choose_builder(options: EngineOptions, nms: bool = False) -> Builder:
    """Return TensorRT if it works, else TensorRT-RTX, which needs no GPU. `nms` is whether the model has NMS."""
    gpu = choose_gpu(options.device)
    try:
        return _start_tensorrt(gpu, options)
    except SetupError as first:
        try:
            return _start_tensorrt_rtx(gpu, options, nms)
        except SetupError as second:
            raise NoBuilderError(f"{first}\n{second}") from None


def _start_tensorrt(gpu: Gpu | None, options: EngineOptions) -> Builder:
    if gpu is None:
        absent = "" if is_installed("tensorrt") else "is not installed, and "
        raise SetupError(f"TensorRT {absent}needs a GPU to build: {explain_missing_gpu(options.device)}")
    version = probe_tensorrt("tensorrt", gpu).version
    if int(version.partition(".")[0]) < 10:
        raise SetupError(f"TensorRT {version} is older than 10")
    if options.nms_plugin and [int(part) for part in version.split(".")[:2]] < [10, 9]:
        raise SetupError(f"--nms-plugin needs TensorRT 10.9 or later, not {version}")
    if options.hardware_compatible and not gpu.supports_hardware_compatibility:
        raise InputError(
            f"--hardware-compatible cannot be used on the {gpu.name} (SM {gpu.sm}): TensorRT supports it only on "
            "SM 80 and later, and not on a Jetson. Leave it out, or build on another GPU"
        )
    return Builder("tensorrt", version, gpu)


def _start_tensorrt_rtx(gpu: Gpu | None, options: EngineOptions, nms: bool) -> Builder:
    if nms:  # its parser aborts the process on a plugin
        raise SetupError(
            "TensorRT-RTX has neither an NMS layer nor plugins (without --nms, yolo-run does NMS on the GPU)"
        )
    if options.version_compatible:
        raise SetupError("TensorRT-RTX cannot build version-compatible engines")
    result = probe_tensorrt("tensorrt-rtx", gpu)
    return Builder("tensorrt-rtx", result.version, gpu, result.runs_portable_plan)
