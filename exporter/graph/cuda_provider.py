"""Starting ONNX Runtime's CUDA provider."""

import contextlib
import io
from typing import Any

import onnxruntime

from exporter.errors import ExporterError, SetupError
from exporter.graph.session import LOG_SEVERITY_FATAL, Session
from exporter.graph.smoke_model import SMOKE_FEEDS, make_smoke_model
from exporter.system.cuda_packages import check_driver_version, get_install_command, get_reinstall_command
from exporter.system.gpu import Gpu

CUDA_PROVIDER = "CUDAExecutionProvider"
_PACKAGE = "onnxruntime-gpu"


def start_cuda_provider(gpu: Gpu) -> list[Any]:
    """Return the `providers` for a session on `gpu`, or raise `SetupError`.

    A convolution is run first, because ONNX Runtime loads cuDNN only then.
    """
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        cause = f"ONNX Runtime {onnxruntime.__version__} is built without CUDA"
        raise SetupError(cause, get_reinstall_command(_PACKAGE, gpu))
    check_driver_version(_PACKAGE, onnxruntime.cuda_version, gpu)
    # The provider logs each cuDNN fallback as an error, to the process's logger instead of the session's.
    onnxruntime.set_default_logger_severity(LOG_SEVERITY_FATAL)
    options = {"device_id": gpu.index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    providers = [(CUDA_PROVIDER, options), "CPUExecutionProvider"]
    with contextlib.redirect_stdout(io.StringIO()) as output:  # it prints its failures
        onnxruntime.preload_dlls()
    causes = [line for line in output.getvalue().splitlines() if line.startswith("Failed")]
    try:
        session = Session(make_smoke_model(), threads=1, providers=providers)
        if CUDA_PROVIDER in session.providers:
            session(SMOKE_FEEDS)
            return providers
    except ExporterError as error:
        causes.append(str(error.__cause__).strip())
    cause = causes[0] if causes else "it cannot load CUDA or cuDNN"
    raise SetupError(f"ONNX Runtime's CUDA provider does not start ({cause})", get_install_command(_PACKAGE, gpu))
