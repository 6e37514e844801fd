"""OpenVINO on the CPU."""

import queue
from typing import Any

import openvino

from exporter.core.boxes import Size
from exporter.errors import CheckError, InputError
from exporter.graph.core import Array
from exporter.graph.onnx_file import OnnxFile
from exporter.runtime.cpu.onnx_backend import OnnxBackend
from exporter.runtime.cpu.optimize import optimize_graph
from exporter.runtime.interfaces import CoreAllocation, Feeds, SessionCache


class OpenVino(OnnxBackend):
    def __init__(self, file: OnnxFile, size: Size) -> None:
        super().__init__(file, optimize_graph(file, size, "openvino"), "OpenVINO on the CPU")
        model = self.graph.model
        self._requests = SessionCache(lambda cores: _compile_model(model, cores))

    def _run_graph(self, feeds: Feeds, cores: CoreAllocation) -> list[Array]:
        idle_requests = self._requests[cores]
        request = idle_requests.get()
        try:
            return list(request.infer(feeds, share_inputs=True).to_tuple())
        except RuntimeError as error:
            raise CheckError(f"OpenVINO failed to run the graph: {error}") from error
        finally:
            idle_requests.put(request)


def _compile_model(model: bytes, cores: CoreAllocation) -> "queue.SimpleQueue[Any]":
    """Compile `model`, and return one inference request per stream. A request serves one thread at a time."""
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where the CPU has it
        "NUM_STREAMS": str(cores.stream_count),
        "INFERENCE_NUM_THREADS": str(cores.core_count),
        "ENABLE_CPU_PINNING": "NO",
    }
    try:
        core = openvino.Core()
        compiled = core.compile_model(core.read_model(model), "CPU", settings)
    except RuntimeError as error:
        raise InputError(f"OpenVINO cannot load the graph: {error}") from error
    idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(cores.stream_count):
        idle_requests.put(compiled.create_infer_request())
    return idle_requests
