"""TensorRT-RTX's runtime configuration, with the kernels that it compiles for a plan cached between starts."""

import hashlib
from typing import Any

from exporter.core.boxes import Shape
from exporter.system.cache import Cache
from exporter.system.gpu import Gpu
from exporter.system.tensorrt_library import Library

_CACHE_ENTRY = "kernels"


class RtxRuntimeConfig:
    """Shared by an engine's execution contexts. Callers hold the device's lock."""

    def __init__(self, library: Library, engine: Any, plan: bytes, gpu: Gpu) -> None:
        self.config = engine.create_runtime_config()
        # A CUDA graph would otherwise keep the slow kernels that serve any shape until the specialized ones are ready.
        strategy = library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.config.dynamic_shapes_kernel_specialization_strategy = strategy
        # A plan built with REQUIRE_USER_ALLOCATION accepts no other strategy.
        self.config.set_execution_context_allocation_strategy(
            library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._runtime_cache = self.config.create_runtime_cache()
        key = hashlib.sha256(plan).hexdigest(), library.trt.__version__, gpu.name, gpu.cuda_version
        self._cache = Cache("tensorrt-rtx", *key)
        stored = self._cache.read_entry(_CACHE_ENTRY)
        self._stored_size = len(stored) if stored and self._runtime_cache.deserialize(stored) else 0
        library.pop_errors()  # a rejected cache is only a miss
        self.config.set_runtime_cache(self._runtime_cache)
        self._saved_shapes: set[Shape] = set()

    def save_cache(self, shape: Shape) -> None:
        """Call after the engine has been enqueued at `shape`. Only the first call for each shape does any work."""
        if shape in self._saved_shapes:
            return
        self._saved_shapes.add(shape)
        data = bytes(self._runtime_cache.serialize() or b"")
        if len(data) > self._stored_size:
            self._cache.write_entry(_CACHE_ENTRY, data)
            self._stored_size = len(data)
        self._cache.evict_old_keys()
