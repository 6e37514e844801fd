"""Select the backend for a model. A backend is imported only when it is selected."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from exporter.core.boxes import Image, Size
from exporter.data.images import PathLike, read_image
from exporter.errors import ExporterError, InputError
from exporter.runtime.host_pipeline import HostPipeline
from exporter.runtime.interfaces import Pipeline
from exporter.runtime.triton.address import is_url, parse_address, redact_url
from exporter.system.gpu import Gpu, choose_gpu, explain_missing_gpu

if TYPE_CHECKING:
    from exporter.runtime.cpu.onnx_backend import OnnxBackend

_BACKENDS = {
    ".onnx": ("onnxruntime", "openvino"),
    ".pt": ("torch", "onnxruntime", "openvino"),
    ".pth": ("torch", "onnxruntime", "openvino"),
    ".engine": ("tensorrt",),
    ".plan": ("tensorrt",),
}
_log = logging.getLogger(__name__)


def open_pipeline(
    model: PathLike, backend: str, device: str | None, imgsz: int | Size | None, batch: int | None
) -> Pipeline:
    """Load `model`. `backend="auto"` prefers a GPU. On a CPU it selects ONNX Runtime, or OpenVINO for INT8."""
    if is_url(model):
        return _open_triton_pipeline(model, backend, device, imgsz)
    path = Path(model)
    if path.suffix.lower() not in _BACKENDS:
        raise InputError(f"{path}: unknown model format. Give an .engine, .onnx or .pt file, or a Triton URL")
    supported_backends = _BACKENDS[path.suffix.lower()]
    if backend not in ("auto", *supported_backends):
        raise InputError(f"{path} runs on {' or '.join(supported_backends)}, not on {backend}")
    is_auto_backend, backend = backend == "auto", supported_backends[0] if backend == "auto" else backend
    if backend == "tensorrt":
        return _open_engine_pipeline(path, device, imgsz, batch)
    for package in (supported_backends[0], backend):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"{package} is not installed. Install it with: pip install {package}")
    if backend == "torch":
        return _load_with_cpu_fallback(
            lambda gpu: _open_checkpoint_pipeline(path, gpu, is_auto_backend, imgsz, batch), device
        )
    return _open_onnx_pipeline(path, backend, is_auto_backend, device, imgsz)


def get_image_reader(model: PathLike) -> Callable[[PathLike], Image]:
    if not is_url(model):
        return read_image
    from exporter.runtime.triton.pipeline import read_file_backed_image

    return read_file_backed_image


def _open_triton_pipeline(url: PathLike, backend: str, device: str | None, imgsz: int | Size | None) -> Pipeline:
    if backend != "auto" or device:
        raise InputError(
            f"{redact_url(url)}: the server selects the backend and device, got backend={backend!r}, "
            f"device={device!r}. Omit --backend and --device"
        )
    from exporter.runtime.triton.pipeline import TritonPipeline

    return TritonPipeline(parse_address(url), imgsz)


def _open_engine_pipeline(path: Path, device: str | None, imgsz: int | Size | None, batch: int | None) -> Pipeline:
    from exporter.runtime.gpu.engine_file import open_engine

    file, gpu = open_engine(path), choose_gpu(device)
    if gpu is None:
        raise InputError(
            f"{path} needs an NVIDIA GPU, and {explain_missing_gpu(device)}. On a CPU, run {file.onnx_path}"
        )
    from exporter.runtime.gpu.load import load_engine

    return load_engine(file, gpu, imgsz, batch)


def _open_checkpoint_pipeline(
    path: Path, gpu: Gpu | None, is_auto_backend: bool, imgsz: int | Size | None, batch: int | None
) -> Pipeline:
    if gpu:
        from exporter.runtime.gpu.load import load_checkpoint

        return load_checkpoint(path, gpu, imgsz, batch)
    if is_auto_backend:
        return _open_onnx_pipeline(path, "onnxruntime", is_auto_backend, "cpu", imgsz)
    from exporter.runtime.cpu.pytorch import PyTorch

    return HostPipeline(path, PyTorch(path, imgsz))


def _open_onnx_pipeline(
    path: Path, backend: str, is_auto_backend: bool, device: str | None, imgsz: int | Size | None
) -> Pipeline:
    if path.suffix.lower() == ".onnx":
        from exporter.graph.onnx_file import open_onnx

        file = open_onnx(path)
    else:
        from exporter.runtime.cpu.lowered import lower_checkpoint

        file = lower_checkpoint(path, imgsz)
    size = file.resolve_input_size(imgsz)
    if backend == "openvino" and device and device.lower() != "cpu":
        raise InputError(f"the openvino backend runs on the CPU, not on device {device}")

    def open_backend(gpu: Gpu | None) -> "OnnxBackend":
        prefers_openvino = is_auto_backend and file.precision == "int8" and gpu is None
        if backend == "openvino" or (prefers_openvino and importlib.util.find_spec("openvino")):
            from exporter.runtime.cpu.ov import OpenVino

            return OpenVino(file, size)
        if prefers_openvino:
            _log.warning("ONNX Runtime runs INT8 no faster than FP32. For speed on a CPU: pip install openvino")
        from exporter.runtime.cpu.ort import OrtCpu, OrtCuda

        return OrtCuda(file, size, gpu) if gpu else OrtCpu(file, size)

    def load_pipeline(gpu: Gpu | None) -> Pipeline:
        onnx_backend = open_backend(gpu)
        onnx_backend.check_layout()
        return HostPipeline(path, onnx_backend)

    return load_pipeline(None) if backend == "openvino" else _load_with_cpu_fallback(load_pipeline, device)


def _load_with_cpu_fallback(load_pipeline: Callable[[Gpu | None], Pipeline], device: str | None) -> Pipeline:
    """Load on the selected device. If a GPU fails and `device` is None, warn and fall back to the CPU."""
    gpu = choose_gpu(device)
    try:
        return load_pipeline(gpu)
    except ExporterError as error:
        if device or gpu is None:
            raise
        pipeline = load_pipeline(None)
        _log.warning("Not using the %s: %s", gpu.name, error)
        return pipeline
