"""A stand-in for TensorRT's runtime, to exercise our own control flow. It is no evidence that an engine ran.

It runs the ONNX model that a plan stands for on ONNX Runtime. Its enums and logger are TensorRT-RTX's real ones, and
a test holds its methods to the names that the real classes have.
"""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import tensorrt_rtx as real

from exporter.graph.core import get_dims, get_dtype
from exporter.graph.session import Session

_DTYPES = {"float32": real.DataType.FLOAT, "float16": real.DataType.HALF, "int32": real.DataType.INT32}


class Library:
    """Takes the place of the module `tensorrt` or `tensorrt_rtx`."""

    def __init__(self, driver, version):
        self.driver, self.__version__ = driver, version
        self.plans = {}
        """The ONNX model and the profile for each plan that can be loaded."""
        self.tamper = lambda outputs: outputs
        self.capturable, self.runs, self.contexts = True, [], 0
        self.compilation_count = 0

    def __getattr__(self, name):
        return getattr(real, name)

    def Runtime(self, logger):
        return Runtime(self, logger)


class Runtime:
    def __init__(self, library, logger):
        self._library, self._logger = library, logger

    def deserialize_cuda_engine(self, plan):
        assert self._library.driver.depth
        if plan in self._library.plans:
            return ICudaEngine(self._library, self._logger, *self._library.plans[plan])
        self._logger.log(real.ILogger.Severity.ERROR, "Serialization assertion failed")
        return None


class ICudaEngine:
    device_memory_size_v2 = 4096

    def __init__(self, library, logger, model, profile):
        self._library, self._logger, self._read_profile, self._session = library, logger, profile, Session(model)
        graph = onnx.load_from_string(model).graph
        self._input, self._outputs = graph.input[0].name, [value.name for value in graph.output]
        self._values = {value.name: value for value in (*graph.input, *reversed(graph.output))}
        self.num_io_tensors = len(self._values)

    def get_tensor_name(self, index):
        return list(self._values)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name == self._input else real.TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        return real.Dims([dim or -1 for dim in get_dims(self._values[name])])

    def get_tensor_dtype(self, name):
        return _DTYPES[get_dtype(self._values[name]).name]

    def get_tensor_format(self, name):
        return real.TensorFormat.LINEAR

    def get_tensor_profile_shape(self, name, profile_index):
        return [real.Dims([batch, 3, height, width]) for batch, height, width in vars(self._read_profile).values()]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        assert self._library.driver.depth
        if self._library.__version__.startswith("1.") and self._read_profile.min != self._read_profile.max:
            assert runtime_config._user_managed, "TensorRT-RTX's dynamic plans are built with REQUIRE_USER_ALLOCATION"
        self._library.contexts += 1
        return IExecutionContext(self, runtime_config)

    def create_engine_inspector(self):
        layers = [{"Name": "stand-in", "Inputs": [{"Datatype": "Float"}]}]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))


class IRuntimeConfig:
    __slots__ = ("_cache", "_user_managed", "dynamic_shapes_kernel_specialization_strategy")

    def set_execution_context_allocation_strategy(self, strategy):
        self._user_managed = strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class IRuntimeCache:
    """Holds the shapes that kernels have been compiled for."""

    def __init__(self):
        self._shapes = []

    def serialize(self):
        return json.dumps(self._shapes).encode()

    def deserialize(self, blob):
        self._shapes = json.loads(blob)
        return True


class IExecutionContext:
    def __init__(self, engine, runtime_config):
        self._compiled_shapes = runtime_config._cache._shapes if runtime_config else []
        self._engine, self._library, self._addresses = engine, engine._library, {}
        self._state, self._ready = 0, False
        self._user_managed, self._device_memory = bool(runtime_config and runtime_config._user_managed), None

    def set_device_memory(self, memory, size):
        assert size >= self._engine.device_memory_size_v2
        self._device_memory = memory, size

    def set_input_shape(self, name, shape):
        engine, expected = self._engine, np.array([shape[0], *shape[2:]])
        if (expected < engine._read_profile.min).any() or (expected > engine._read_profile.max).any():
            return False
        blank = np.zeros(shape, get_dtype(engine._values[name]))
        self._like = dict(zip([name, *engine._outputs], [blank, *engine._session({name: blank})], strict=True))
        self._state, self._ready = self._state + 1, False
        return True

    def get_tensor_shape(self, name):
        return real.Dims(self._like[name].shape)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        self._state += 1
        return True

    def is_stream_capturable(self, stream):
        return self._library.capturable

    def execute_async_v3(self, stream_handle):
        engine, library, state = self._engine, self._library, self._state
        assert library.driver.depth
        if library.driver.capturing(stream_handle):
            assert self._ready, "captured before it had run at this shape"
            if not library.capturable:
                engine._logger.log(real.ILogger.Severity.ERROR, "operation not permitted when stream is capturing")
                return False
        self._ready = True
        if (shape := list(self._like[engine._input].shape)) not in self._compiled_shapes:
            self._compiled_shapes.append(shape)
            library.compilation_count += 1

        def run():
            assert state == self._state, "a graph outlived the state that it was captured in"
            if self._user_managed:
                library.driver.bytes_at(*self._device_memory)
            library.runs.append(self._like[engine._input].shape)
            outputs = library.tamper(engine._session({engine._input: self._array(engine._input)}))
            for name, output in zip(engine._outputs, outputs, strict=True):
                self._array(name)[:] = output

        library.driver.enqueue(stream_handle, run)
        return True

    def _array(self, name):
        like = self._like[name]
        return self._library.driver.bytes_at(self._addresses[name], like.nbytes).view(like.dtype).reshape(like.shape)
