from functools import partial

import pytest

from tests.support.executors import GpuExecutor, InterpreterExecutor, PtxExecutor


@pytest.fixture(params=["source", "ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
def executor(request):
    """Makes a fresh executor of one kind."""
    if request.param == "gpu":
        gpu = request.getfixturevalue("gpu")
        from exporter.runtime.gpu.cuda import open_device

        with open_device(gpu).activate_context():
            yield partial(GpuExecutor, open_device(gpu))
    elif request.param == "source":
        pytest.importorskip("triton")
        yield InterpreterExecutor
    else:
        yield PtxExecutor
