"""Three ways to execute a kernel launch: its Triton source on the CPU, its PTX on the CPU, and its PTX on a GPU."""

import importlib
import types

import numpy as np

from tests.support.ptx import Program


class HostExecutor:
    def __init__(self):
        self._arrays = {}

    def put(self, array):
        """The address of a copy."""
        copy = np.array(array, order="C")
        self._arrays[copy.ctypes.data] = copy
        return copy.ctypes.data

    def get(self, address, like):
        return self._arrays[address]


class InterpreterExecutor(HostExecutor):
    """Triton's interpreter."""

    def launch(self, launch):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        def argument(kind, value):
            dtype = tl.str_to_ty(kind, None)
            return tl.tensor(TensorHandle(np.array([value], np.uint64 if kind[0] == "*" else np.int32), dtype), dtype)

        kernel = launch.kernel
        function = getattr(importlib.import_module(f"trt_plugins.kernels.{kernel.module}"), kernel.entry)
        assert isinstance(function.fn, types.FunctionType) and type(function).__name__ == "InterpretedFunction"
        with np.errstate(all="ignore"):
            function[launch.grid](*map(argument, kernel.signature, launch.arguments), **kernel.constants)


class PtxExecutor(HostExecutor):
    def launch(self, launch):
        program = Program(launch.kernel.ptx.decode())
        sizes = zip(launch.arguments, program.parameters.values(), strict=True)
        allocations = {address: array.nbytes for address, array in self._arrays.items()}
        arguments = [value.to_bytes(size, "little") for value, size in sizes]
        program.run(launch.grid, launch.kernel.shared_bytes, arguments, allocations)


class GpuExecutor:
    """Needs its device to be current."""

    def __init__(self, device):
        from exporter.runtime.gpu.cuda import Stream

        self._stream, self._memory = Stream(device), []
        self.launch = self._stream.launch_kernel

    def put(self, array):
        from exporter.runtime.gpu.cuda import Memory

        data = np.array(array, order="C").reshape(-1).view(np.uint8)
        pinned, memory = Memory(self._stream.device, pinned=True), Memory(self._stream.device)
        self._memory.append(memory)
        pinned.reserve_bytes(data.size)
        pinned.to_array()[:] = data
        self._stream.copy_memory(memory.reserve_bytes(data.size), pinned.address, data.size)
        self._stream.synchronize_stream()
        return memory.address

    def get(self, address, like):
        return self._stream.read_array(address, like.shape, like.dtype)
