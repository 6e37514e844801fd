"""A stand-in for the CUDA driver, to exercise our own control flow. It is no evidence that anything ran on a GPU.

It is strict where the real one is unforgiving: work happens only when a stream is waited for, fresh memory holds
rubbish, freed memory is out of bounds, and most calls need the context. Kernels run from their PTX in `ptx.py`.
"""

import ctypes
import itertools
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
from cuda.bindings import driver as real

from tests.support.ptx import Program, get_host_bytes

_WITHOUT_CONTEXT = {"cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent"}


class DriverError(Exception):
    pass


class Driver:
    """Takes the place of `cuda.bindings.driver`."""

    def __init__(self, check_types):
        """`check_types` shows each function's first call to the real bindings too, which must have no driver."""
        self.calls, self.allocations, self.free_bytes = Counter(), {}, 2**32
        self.reused_block_size = 0
        """If set, an allocation of up to this size gets the address that was freed last, as it may on a real driver."""
        self._freed_address, self._free_counts = None, Counter()
        self._check_types, self._local, self._numbers = check_types, threading.local(), itertools.count(1)
        self._arrays, self._objects, self._queues, self._captures = {}, {}, {}, {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)

        def call(*arguments):
            if self._check_types and not self.calls[name]:
                with suppress(RuntimeError):  # raised for want of a driver, after the arguments are converted
                    getattr(real, name)(*arguments)
            self.calls[name] += 1
            assert name in _WITHOUT_CONTEXT or self.depth, f"{name} with no current context"
            try:
                result = getattr(self, f"_{name}")(*arguments)
            except DriverError as error:
                return getattr(real.CUresult, f"CUDA_ERROR_{error}"), None
            return (real.CUresult.CUDA_SUCCESS,) + (result,) * (result is not None)

        assert hasattr(Driver, f"_{name}"), name
        return call

    @property
    def depth(self):
        return getattr(self._local, "depth", 0)

    def enqueue(self, stream, operation):
        self._captures.get(stream, self._queues[stream]).append(operation)

    def capturing(self, stream):
        return stream in self._captures

    def bytes_at(self, address, size):
        spans = self.allocations.copy().items()
        assert any(start <= address and address + size <= start + length for start, length in spans), "out of bounds"
        return get_host_bytes(address, size)

    def _create_handle(self, kind, value):
        number = next(self._numbers)
        self._objects[number] = value
        return kind(number)

    def _cuInit(self, flags):
        pass

    def _cuDeviceGet(self, index):
        return real.CUdevice(index)

    def _cuDevicePrimaryCtxRetain(self, device):
        return self._create_handle(real.CUcontext, device)

    def _cuCtxPushCurrent(self, context):
        self._local.depth = self.depth + 1

    def _cuCtxPopCurrent(self):
        self._local.depth -= 1

    def _cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        return self._create_handle(real.CUmodule, Program(image[:-1].decode()))

    def _cuModuleGetFunction(self, module, name):
        assert self._objects[int(module)].entry == name.decode()
        return real.CUfunction(int(module))

    def _cuMemAllocHost(self, size):
        if size > self.free_bytes:
            raise DriverError("OUT_OF_MEMORY")
        if self.reused_block_size and self._freed_address and size <= self.reused_block_size:
            address, self._freed_address = self._freed_address, None
        else:
            array = np.full(max(size, self.reused_block_size) + 16, 0xFF, np.uint8)
            address = array.ctypes.data
            self._arrays[address] = array  # never released, so that NumPy cannot return the address again
        self.allocations[address] = size
        return address

    def _cuMemAlloc(self, size):
        return real.CUdeviceptr(self._cuMemAllocHost(size))

    def _cuMemFree(self, address):
        del self.allocations[address]
        self._freed_address = address
        self._free_counts[address] += 1

    _cuMemFreeHost = _cuMemFree

    def _cuStreamCreate(self, flags):
        number = 100 + next(self._numbers)
        self._queues[number] = []
        return real.CUstream(number)

    def _cuStreamDestroy(self, stream):
        del self._queues[stream]

    def _cuStreamSynchronize(self, stream):
        assert not self.capturing(stream)
        while self._queues[stream]:
            self._queues[stream].pop(0)()

    def _cuMemcpyAsync(self, target, source, size, stream):
        free_counts = self._free_counts[target], self._free_counts[source]

        def copy():
            assert (self._free_counts[target], self._free_counts[source]) == free_counts, "use after free"
            np.copyto(self.bytes_at(target, size), self.bytes_at(source, size))

        self.enqueue(stream, copy)

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.enqueue(stream, lambda: np.copyto(get_host_bytes(target, size), self.bytes_at(source, size)))

    def _cuLaunchKernel(self, function, *launch):
        grid, block, (shared_bytes, stream, pointers, extra) = launch[:3], launch[3:6], launch[6:]
        program = self._objects[int(function)]
        assert (block, extra) == ((program.threads, 1, 1), 0)
        addresses = (ctypes.c_void_p * len(program.parameters)).from_address(pointers)
        arguments = list(map(ctypes.string_at, addresses, program.parameters.values()))
        self.enqueue(stream, lambda: program.run(grid, shared_bytes, arguments, self.allocations.copy()))

    def _cuStreamBeginCapture(self, stream, mode):
        assert not self.capturing(stream)
        self._captures[stream] = []

    def _cuStreamEndCapture(self, stream):
        return self._create_handle(real.CUgraph, self._captures.pop(stream))

    def _cuGraphInstantiate(self, graph, flags):
        return self._create_handle(real.CUgraphExec, self._objects[int(graph)])

    def _cuGraphLaunch(self, executable, stream):
        self._queues[stream] += self._objects[int(executable)]

    def _cuGraphDestroy(self, graph):
        del self._objects[int(graph)]

    _cuGraphExecDestroy = _cuGraphDestroy
