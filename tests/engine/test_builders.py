"""Which builder is chosen. The GPU and the libraries are stand-ins; nothing is built."""

import pytest

from exporter.engine import builders, probe
from exporter.engine.options import EngineOptions
from exporter.errors import InputError
from exporter.system.gpu import Gpu

TURING, AMPERE, ORIN = Gpu(0, "T4", 75), Gpu(0, "A10", 86), Gpu(0, "Orin", 87)
BOTH = {"tensorrt": "10.9.0", "tensorrt-rtx": "1.7.1"}


@pytest.fixture
def choose(monkeypatch):
    def on_machine(gpu, installed, **options):
        monkeypatch.setattr(builders, "choose_gpu", lambda _: gpu)
        monkeypatch.setattr(probe, "find_spec", lambda module: installed.get(module.replace("_", "-")))
        monkeypatch.setattr(
            probe, "call_in_subprocess", lambda _, package, *a, **k: probe.ProbeResult(installed[package])
        )
        return builders.choose_builder(EngineOptions(**options)).name

    return on_machine


def test_tensorrt_is_preferred_when_usable(choose):
    assert choose(AMPERE, BOTH) == "tensorrt"
    assert choose(None, BOTH) == "tensorrt-rtx"
    assert choose(AMPERE, BOTH | {"tensorrt": "8.6.1"}) == "tensorrt-rtx"


@pytest.mark.parametrize(
    ("gpu", "installed", "options", "cause"),
    [
        (AMPERE, {}, {}, "TensorRT is not installed.*pip install tensorrt\nTensorRT-RTX is not installed"),
        (Gpu(0, "A10", 86, (12, 2)), {}, {}, "pip install tensorrt-cu12\n.*pip install tensorrt-rtx-cu12"),
        (None, {"tensorrt": "11.0.0"}, {}, "needs a GPU"),
        (None, BOTH, {"version_compatible": True}, "version-compatible"),
        (AMPERE, {"tensorrt": "10.3.0"}, {"nms_plugin": True}, "needs TensorRT 10.9 or later, not 10.3.0"),
    ],
)
def test_no_builder_error_names_the_cause(choose, gpu, installed, options, cause):
    with pytest.raises(builders.NoBuilderError, match=cause):
        choose(gpu, installed, **options)


@pytest.mark.parametrize("gpu", [TURING, ORIN, Gpu(0, "Thor", 110)])
def test_hardware_compatibility_is_refused_where_tensorrt_does_not_support_it(choose, gpu):
    with pytest.raises(InputError, match=f"--hardware-compatible cannot be used on the {gpu.name}"):
        choose(gpu, BOTH, hardware_compatible=True)
    assert choose(gpu, BOTH) == choose(AMPERE, BOTH, hardware_compatible=True) == "tensorrt"
