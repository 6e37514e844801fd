"""The device that PyTorch computes on."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import torch

from exporter.errors import SetupError
from exporter.system.cuda_packages import check_driver_version, get_reinstall_command
from exporter.system.gpu import Gpu

_log = logging.getLogger(__name__)

_CUDNN_FLAGS_LOCK = threading.Lock()  # the flags are process-wide, and several threads run inference


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Run one forward pass with FP32 convolutions. It holds a lock and is not reentrant."""
    with _CUDNN_FLAGS_LOCK, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def open_torch_device(gpu: Gpu) -> torch.device:
    """Return the device for `gpu` once a convolution has run on it, or raise `SetupError`."""
    if torch.version.cuda is None:
        raise SetupError(f"PyTorch {torch.__version__} is built without CUDA", get_reinstall_command("torch", gpu))
    check_driver_version("torch", torch.version.cuda, gpu)
    device = torch.device("cuda", gpu.index)
    try:
        ones = torch.ones((1, 1, 1, 1), device=device)
        torch.nn.functional.conv2d(ones, ones).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        fix = "free some GPU memory" if "out of memory" in cause else get_reinstall_command("torch", gpu)
        raise SetupError(f"PyTorch {torch.__version__} does not start on the {gpu.name} ({cause})", fix) from error
    return device


def choose_torch_device(gpu: Gpu | None) -> torch.device:
    """Return the device for `gpu` if PyTorch can use it. Otherwise log the cause and return the CPU."""
    if gpu:
        try:
            return open_torch_device(gpu)
        except SetupError as error:
            _log.warning("PyTorch is not using the %s: %s", gpu.name, error)
    return torch.device("cpu")
