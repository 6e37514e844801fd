"""Running a graph on ONNX Runtime."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime

from exporter.errors import CheckError, InputError
from exporter.graph.core import Array
from exporter.system.threads import get_thread_limit

onnxruntime.disable_telemetry_events()  # in case the caller imported it before our opt-out was set

LOG_SEVERITY_FATAL = 4  # errors arrive as exceptions; the log would repeat them
_ALLOCATION_FAILURE = re.compile("bad_alloc|bad allocation|Failed to allocate memory")


class Session:
    """From named arrays to the graph's outputs, in order. Several threads may run one session."""

    def __init__(
        self,
        model: bytes,
        threads: int = 0,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
        weights: Mapping[str, Array] | None = None,
    ) -> None:
        """Load `model`. `weights` holds the constants that `Graph.serialize_with_external_weights` left out of it."""
        options = onnxruntime.SessionOptions()
        if weights:
            self._weights = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
            options.add_external_initializers(list(weights), self._weights)
        options.intra_op_num_threads = threads or get_thread_limit() or 0
        options.log_severity_level = LOG_SEVERITY_FATAL
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores free between runs
        # Quantized graphs are computed in floating point: the INT8 kernels saturate on a CPU without VNNI.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
        except Exception as error:  # its exceptions share no base class
            raise InputError(f"ONNX Runtime {onnxruntime.__version__} cannot load the graph: {error}") from error
        self.providers: list[str] = self._session.get_providers()

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        try:
            return list(self._session.run(None, feeds))
        except Exception as error:
            if isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(str(error)):
                shapes = ", ".join(str(list(array.shape)) for array in feeds.values())
                raise InputError(f"out of memory for input {shapes}. Use a smaller --batch-size or --imgsz") from error
            raise CheckError(f"ONNX Runtime failed to run the graph: {error}") from error
