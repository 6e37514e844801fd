"""Wrappers of the CUDA driver's calls. Each needs `Device.activate_context()` around it."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exporter.errors import ExporterError, SetupError
from exporter.system.cuda_packages import check_driver_version
from exporter.system.gpu import Gpu, call_driver_api, import_driver_api
from trt_plugins.catalog import KERNELS, MIN_SM, Kernel
from trt_plugins.launches import Launch

driver = import_driver_api()

StreamOperation = Callable[[], None]
"""Puts operations on a stream, and does not wait for them."""


class CudaError(ExporterError):
    """A call to the driver, or to a library on top of it, failed."""


def _call_driver(name: str, *arguments: Any) -> Any:
    status, result = call_driver_api(driver, name, *arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise CudaError("the GPU is out of memory. Free some, or use a smaller --batch-size or --imgsz")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{name} failed with {status.name}")
    return result


class Device:
    """A GPU's primary context, which TensorRT and torch use too, with our kernels loaded into it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.lock = threading.RLock()
        """Held while a library is called, since it may wait for the whole GPU and so break another thread's capture."""
        if gpu.sm < MIN_SM:
            raise SetupError(f"the kernels need SM {MIN_SM} or later, and the {gpu.name} is SM {gpu.sm}")
        check_driver_version("yolo-export", "12", gpu)
        _call_driver("cuInit", 0)
        self._context = _call_driver("cuDevicePrimaryCtxRetain", _call_driver("cuDeviceGet", gpu.index))
        with self.activate_context():
            self.functions = {kernel: self._load_kernel(kernel) for kernel in KERNELS}

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the primary context current, and restore the thread's previous context on exit."""
        _call_driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def register_finalizer(self, owner: object, name: str, handle: Any) -> "weakref.finalize[..., Any]":
        """Call the driver's function `name` once `owner` is gone. At exit the driver cleans up by itself."""

        push, free, pop = driver.cuCtxPushCurrent, getattr(driver, name), driver.cuCtxPopCurrent

        def free_resource() -> None:
            if not push(self._context)[0]:  # after a fault every call fails, and that has been reported
                free(handle)
                pop()

        finalizer = weakref.finalize(owner, free_resource)
        finalizer.atexit = False
        return finalizer

    @staticmethod
    def _load_kernel(kernel: Kernel) -> Any:
        module = _call_driver("cuModuleLoadData", kernel.ptx + b"\0")
        return _call_driver("cuModuleGetFunction", module, kernel.entry.encode())


_open_device = cache(Device)


def open_device(gpu: Gpu) -> Device:
    """Return the one `Device` of `gpu`, so that every pipeline on it shares its lock and its kernels."""
    return _open_device(gpu)


class Memory:
    """Bytes on the GPU or, if pinned, host memory that the GPU can copy without the CPU. It only grows."""

    def __init__(self, device: Device, *, pinned: bool = False) -> None:
        self.address = self.size = 0
        self.allocation_count = 0
        """Tells allocations apart. The address cannot: the driver may return the one that was just freed."""
        self._device = device
        self._calls = ("cuMemAllocHost", "cuMemFreeHost") if pinned else ("cuMemAlloc", "cuMemFree")
        self._release: Callable[[], object] = lambda: None

    def reserve_bytes(self, size: int) -> int:
        """Return the address of at least `size` bytes. Growing reallocates, and discards the content."""
        if size > self.size:
            with self._device.lock:
                self._release()
                self.allocation_count += 1
                self.address = self.size = 0
                self.address, self.size = int(_call_driver(self._calls[0], size)), size
                self._release = self._device.register_finalizer(self, self._calls[1], self.address)
        return self.address

    def to_array(self) -> NDArray[np.uint8]:
        """Return a view of pinned memory, which is valid until the memory grows or is freed."""
        return np.frombuffer(memoryview((ctypes.c_uint8 * self.size).from_address(self.address)), np.uint8)


class Stream:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.handle = int(_call_driver("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        device.register_finalizer(self, "cuStreamDestroy", self.handle)

    def copy_memory(self, target: int, source: int, size: int) -> None:
        """Enqueue a copy in any direction: the driver infers it from the addresses."""
        _call_driver("cuMemcpyAsync", target, source, size, self.handle)

    def launch_kernel(self, launch: Launch) -> None:
        values = np.array(launch.arguments, np.uint64)  # little-endian, so a 32-bit argument is its slot's first half
        pointers = np.arange(values.ctypes.data, values.ctypes.data + values.nbytes, values.itemsize, dtype=np.uint64)
        kernel = launch.kernel
        shape = (*launch.grid, kernel.threads, 1, 1, kernel.shared_bytes)
        _call_driver("cuLaunchKernel", self.device.functions[kernel], *shape, self.handle, pointers.ctypes.data, 0)

    def synchronize_stream(self) -> None:
        _call_driver("cuStreamSynchronize", self.handle)

    def read_array(self, address: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """Copy GPU memory to a new array, and wait for it."""
        array = np.empty(shape, dtype)
        _call_driver("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.handle)
        self.synchronize_stream()
        return array

    def capture_graph(self, operation: StreamOperation) -> StreamOperation:
        """Capture `operation` as a CUDA graph without running it, and return a function that launches the graph."""
        # Relaxed, because the garbage collector may free memory at any time, and other threads are not ours to stop.
        _call_driver("cuStreamBeginCapture", self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            operation()
        finally:
            graph = _call_driver("cuStreamEndCapture", self.handle)
        try:
            executable = _call_driver("cuGraphInstantiate", graph, 0)
        finally:
            _call_driver("cuGraphDestroy", graph)

        def launch_graph() -> None:
            _call_driver("cuGraphLaunch", executable, self.handle)

        self.device.register_finalizer(launch_graph, "cuGraphExecDestroy", executable)
        return launch_graph
