"""Fixtures for the GPU path: a real GPU where there is one, and a simulated one everywhere."""

import hashlib
import sys
from dataclasses import replace
from functools import cache

import pytest

from exporter.core.manifest import Engine
from exporter.engine.options import EngineOptions
from exporter.graph.onnx_file import open_onnx
from exporter.system import tensorrt_library
from exporter.system.gpu import Driver, Gpu, find_gpu

SIMULATED_GPU = Gpu(0, "Simulated GPU", 86, (13, 0))
VERSIONS = {"tensorrt": "10.9.0.34", "tensorrt-rtx": "1.7.1.116"}


@pytest.fixture
def gpu():
    """A real one. Tests that use it are marked `gpu`."""
    return find_gpu() or pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def driver(monkeypatch):
    """The machine seems to have one GPU, behind the stand-in driver."""
    pytest.importorskip("cuda.bindings")
    from exporter.runtime.gpu import cuda
    from tests.support.driver import Driver as SimulatedDriver

    stand_in = SimulatedDriver(check_types=find_gpu() is None)
    monkeypatch.setattr(cuda, "driver", stand_in)
    monkeypatch.setattr(cuda, "_open_device", cache(cuda.Device))
    monkeypatch.setattr(
        "exporter.system.gpu.query_driver", lambda: Driver(True, SIMULATED_GPU.cuda_version, (SIMULATED_GPU,))
    )
    return stand_in


@pytest.fixture
def libraries(driver, monkeypatch):
    """Stand-ins for both TensorRTs, by package name."""
    pytest.importorskip("tensorrt_rtx")
    from exporter.runtime.gpu import engine_network
    from tests.support.tensorrt_runtime import Library

    stand_ins = {package: Library(driver, version) for package, version in VERSIONS.items()}
    for package, library in stand_ins.items():
        monkeypatch.setitem(sys.modules, package.replace("-", "_"), library)
    monkeypatch.setattr(engine_network, "load_library", cache(tensorrt_library.Library))
    monkeypatch.setattr(  # the stand-ins exist only in this process
        "exporter.export.execute.call_in_subprocess",
        lambda function, *arguments, on_message: function(on_message, *arguments),
    )
    return stand_ins


@pytest.fixture
def pretend_engine(libraries, tmp_path):
    """Writes a made-up plan for one of our ONNX files, which only the stand-in can load, and a manifest for it."""

    def write(onnx_path, package="tensorrt", options=None, **record):
        file = open_onnx(onnx_path)
        manifest, model = file.manifest, file.full_model.SerializeToString()
        shape, free = (manifest.batch_size, *manifest.imgsz), manifest.dynamic
        profile = (options or EngineOptions()).resolve_profile(shape, 32, free_batch=free, free_size=free)
        plan = (b"ftrt" if package == "tensorrt" else b"vtrt") + hashlib.sha256(model).digest() * 10
        libraries[package].plans[plan] = model, profile
        digest = hashlib.sha256(plan).hexdigest()
        engine = Engine(digest, "", package, VERSIONS[package], SIMULATED_GPU.name, 86, False, False, profile, False)
        path = tmp_path / "model.engine"
        path.write_bytes(plan)
        engine = replace(engine, size=len(plan), **record)
        path.with_suffix(".engine.json").write_text(replace(manifest, engine=engine).to_json())
        return path

    return write
