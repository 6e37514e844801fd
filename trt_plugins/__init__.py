"""GPU kernels for letterbox and NMS, and the TensorRT plugin that wraps the NMS kernel.

`kernels/` is their source, in the Triton language. `compile` turns it into `ptx/`, which any driver runs on any GPU
from SM 75 on. So running them needs no compiler, no Triton and no torch: only `launches`, which is plain data.
"""
