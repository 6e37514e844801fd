"""ONNX Runtime, on the CPU or CUDA."""

from exporter.core.boxes import Size
from exporter.graph.core import Array
from exporter.graph.cuda_provider import start_cuda_provider
from exporter.graph.onnx_file import OnnxFile
from exporter.graph.session import Session
from exporter.runtime.cpu.onnx_backend import OnnxBackend
from exporter.runtime.cpu.optimize import optimize_graph
from exporter.runtime.interfaces import CoreAllocation, Feeds, SessionCache
from exporter.system.gpu import Gpu


class OrtCpu(OnnxBackend):
    def __init__(self, file: OnnxFile, size: Size) -> None:
        super().__init__(file, optimize_graph(file, size, "onnxruntime"), "ONNX Runtime on the CPU")
        model, weights = self.graph.model, self.graph.weights
        # Every calling thread works too, beside a pool that has one thread fewer than is asked for.
        self._sessions = SessionCache(
            lambda cores: Session(model, cores.core_count - cores.stream_count + 1, weights=weights)
        )

    def _run_graph(self, feeds: Feeds, cores: CoreAllocation) -> list[Array]:
        return self._sessions[cores](feeds)


class OrtCuda(OnnxBackend):
    def __init__(self, file: OnnxFile, size: Size, gpu: Gpu) -> None:
        providers = start_cuda_provider(gpu)
        super().__init__(file, optimize_graph(file, size, "cuda"), f"ONNX Runtime on {gpu.name}")
        self._session = Session(self.graph.model, threads=1, providers=providers)

    def _run_graph(self, feeds: Feeds, cores: CoreAllocation) -> list[Array]:
        return self._session(feeds)
