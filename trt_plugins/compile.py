"""Compiling the kernels to PTX, with no GPU: `python -m trt_plugins.compile [DIRECTORY]`."""

import hashlib
import importlib
import json
import re
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from trt_plugins.catalog import KERNELS, MIN_SM, PTX_DIRECTORY, Kernel

_PTX_VERSION = 80
"""That of CUDA 12.0, so that every driver since can read it."""


def hash_kernel_source(kernel: Kernel) -> str:
    """Return a hash that changes whenever the kernel must be compiled again."""
    source = (Path(__file__).with_name("kernels") / f"{kernel.module}.py").read_text()
    return hashlib.sha256(f"{source}{kernel.signature}{kernel.constants}{kernel.threads}".encode()).hexdigest()


def compile_kernel(kernel: Kernel) -> str:
    function = getattr(importlib.import_module(f"trt_plugins.kernels.{kernel.module}"), kernel.entry)
    types = dict(zip(function.arg_names, (*kernel.signature, *["constexpr"] * len(kernel.constants)), strict=True))
    triton.knobs.compilation.disable_line_info = True
    compiled = triton.compile(
        triton.compiler.ASTSource(function, types, kernel.constants),
        target=GPUTarget("cuda", MIN_SM, 32),
        # Every product is rounded and no small value is flushed to zero, as in NumPy.
        options={
            "num_warps": kernel.threads // 32,
            "ptx_version": _PTX_VERSION,
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,
        },
    )
    metadata = {
        "shared_bytes": compiled.metadata.shared,
        "triton": triton.__version__,
        "source": hash_kernel_source(kernel),
    }
    code = (
        line.partition("//")[0].rstrip()
        for line in _remove_scratch_parameters(compiled.asm["ptx"], kernel).splitlines()
    )
    origin = f"// Written by `make kernels` from kernels/{kernel.module}.py. Do not edit."
    return "\n".join([f"// {json.dumps(metadata)}", origin, *filter(None, code), ""])


def _remove_scratch_parameters(ptx: str, kernel: Kernel) -> str:
    """Remove the scratch pointers that Triton appends. These kernels use none, and TensorRT would not pass them."""
    declared = re.findall(rf"(,\s*\.param [^,()]*({kernel.entry}_param_\d+))", ptx)
    for declaration, name in declared[len(kernel.signature) - 1 :]:
        ptx = ptx.replace(declaration, "")
        if re.search(rf"\b{name}\b", ptx):
            raise RuntimeError(f"{kernel.name} uses Triton's scratch memory, which nothing provides")
    return ptx


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]) if sys.argv[1:] else PTX_DIRECTORY
    for parameter in KERNELS:
        (output_directory / parameter.path.name).write_text(compile_kernel(parameter))
