"""The shipped PTX is that of the source, and assembles for every GPU. Nothing here runs it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from exporter.core.nms import Thresholds
from tests.kernels.test_nms import run_nms
from tests.support.executors import PtxExecutor
from tests.support.ptx import Program
from tests.support.rows import make_crowd
from trt_plugins import launches
from trt_plugins.catalog import KERNELS, SUPPRESS

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_ptx_is_current_and_takes_exactly_its_arguments(kernel):
    from trt_plugins.compile import hash_kernel_source

    assert kernel.metadata["source"] == hash_kernel_source(kernel), "run make kernels"
    program = Program(kernel.ptx.decode())
    assert list(program.parameters.values()) == [8 if kind[0] == "*" else 4 for kind in kernel.signature]
    assert (program.entry, program.threads) == (kernel.entry, kernel.threads)


def test_source_compiles_to_the_shipped_ptx(tmp_path):
    settings = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "trt_plugins.compile", tmp_path], env=settings, cwd=root, check=True)
    if triton.__version__ != SUPPRESS.metadata["triton"]:
        pytest.skip(f"it compiles, but the shipped PTX is from Triton {SUPPRESS.metadata['triton']}")
    assert [(tmp_path / kernel.path.name).read_bytes() for kernel in KERNELS] == [kernel.ptx for kernel in KERNELS]


@pytest.mark.parametrize("sm", [75, 80, 86, 87, 89, 90, 100, 120])
def test_ptx_assembles_without_spilling(sm, tmp_path):
    from triton.backends.nvidia.compiler import get_ptxas

    def assemble(kernel):
        words = [get_ptxas(sm).path, f"-arch=sm_{sm}", "-v", kernel.path, "-o", tmp_path / kernel.name]
        return subprocess.run(words, capture_output=True, text=True, check=True).stderr

    with ThreadPoolExecutor() as pool:
        assert all(" 0 bytes spill stores" in log for log in pool.map(assemble, KERNELS))


def test_simulator_detects_a_missing_barrier(monkeypatch):
    broken = replace(SUPPRESS)
    vars(broken)["ptx"] = SUPPRESS.ptx.replace(b"bar.sync \t0;", b"")
    monkeypatch.setattr(launches, "SUPPRESS", broken)
    with pytest.raises(AssertionError, match="warps race"):
        run_nms(PtxExecutor(), make_crowd(0, 60, 1, 25)[None], Thresholds(max_det=2))


def test_simulator_detects_an_out_of_bounds_read():
    run = PtxExecutor()
    candidates = launches.CandidateBuffers(*(run.put(np.zeros(40, np.float32)) for _ in range(4)))
    rows = run.put(np.zeros((9, 6), np.float32))
    with pytest.raises(AssertionError, match="outside any allocation"):
        run.launch(
            launches.make_score_launch(
                rows, 1, "float32", launches.RowLayout(10, 60, 6, 1, 4, 5, 1), 0, 0.25, candidates
            )
        )
