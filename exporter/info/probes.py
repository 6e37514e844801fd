"""Starting each runtime. Every function runs in a child process, returns details for the report, or raises."""

from exporter.system.gpu import Gpu


def import_dependencies() -> str:
    import cv2
    import numpy
    import onnx

    import exporter.runtime  # noqa: F401

    return f"NumPy {numpy.__version__}, OpenCV {cv2.__version__}, onnx {onnx.__version__}"


def start_onnxruntime() -> str:
    import onnxruntime

    from exporter.graph.session import Session
    from exporter.graph.smoke_model import SMOKE_FEEDS, make_smoke_model

    Session(make_smoke_model())(SMOKE_FEEDS)
    return f"providers: {', '.join(onnxruntime.get_available_providers())}"


def start_onnxruntime_cuda(gpu: Gpu) -> str:
    import onnxruntime

    from exporter.graph.cuda_provider import start_cuda_provider

    start_cuda_provider(gpu)
    return f"CUDA {onnxruntime.cuda_version}"


def start_openvino() -> str:
    import openvino

    from exporter.graph.smoke_model import SMOKE_FEEDS, make_smoke_model

    core = openvino.Core()
    core.compile_model(core.read_model(make_smoke_model()), "CPU")(SMOKE_FEEDS)
    return str(core.get_property("CPU", "FULL_DEVICE_NAME")).strip()


def start_torch() -> str:
    import torch

    torch.ones(1).numpy()  # fails in a build for NumPy 1
    return f"{torch.backends.cpu.get_cpu_capability()} kernels"


def start_torch_cuda(gpu: Gpu) -> str:
    import torch

    from exporter.model.device import open_torch_device

    open_torch_device(gpu)
    return f"CUDA {torch.version.cuda}"


def load_kernels(gpu: Gpu) -> str:
    from exporter.runtime.gpu.cuda import open_device

    return f"{len(open_device(gpu).functions)} kernels loaded"
