"""The build itself, as a program: `python -m exporter.engine.worker REQUEST`.

It runs apart from the export because Polygraphy binds to one TensorRT when it is imported, because a native crash
must not take the export down, and so that Ctrl-C can end a build that would run for minutes.
"""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec
from polygraphy.backend import trt as loaders
from polygraphy.logger import G_LOGGER
from polygraphy.mod.trt_importer import lazy_import_trt

from exporter.engine.request import MODEL_FILENAME, PLAN_FILENAME, PROGRESS_PREFIX, TIMINGS_FILENAME, Request

trt: Any = lazy_import_trt()


class _ProgressMonitor(trt.IProgressMonitor):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.IProgressMonitor.__init__(self)
        self._steps: dict[str, int] = {}

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self._steps[phase_name] = num_steps
        self.step_complete(phase_name, -1)

    def step_complete(self, phase_name: str, step: int) -> bool:
        sys.stdout.write(f"\n{PROGRESS_PREFIX}{json.dumps([phase_name, step + 1, self._steps.get(phase_name)])}\n")
        sys.stdout.flush()
        return True

    def phase_finish(self, phase_name: str) -> None:
        self._steps.pop(phase_name, None)


def build_plan(request: Request) -> None:
    if request.plugin:
        from trt_plugins.plugin import register_plugin

        register_plugin(request.plugin.max_det, request.plugin.iou_thres, request.plugin.agnostic_nms)
    builder, network, parser = loaders.network_from_onnx_bytes(Path(MODEL_FILENAME).read_bytes(), strongly_typed=True)
    shapes = [(batch, 3, height, width) for batch, height, width in vars(request.profile).values()]
    monitor = _ProgressMonitor()
    config = loaders.create_config(
        builder,
        network,
        tf32=False,
        profiles=[loaders.Profile().add(request.input_name, *shapes)],
        memory_pool_limits={trt.MemoryPoolType.WORKSPACE: request.workspace_bytes} if request.workspace_bytes else None,
        version_compatible=request.version_compatible,
        hardware_compatibility_level=trt.HardwareCompatibilityLevel.AMPERE_PLUS
        if request.hardware_compatible and not request.rtx
        else None,
        load_timing_cache=TIMINGS_FILENAME if request.use_timings and Path(TIMINGS_FILENAME).exists() else None,
        progress_monitor=monitor,
        profiling_verbosity=trt.ProfilingVerbosity.DETAILED,  # keeps each layer's types for the inspector
    )
    if request.rtx:
        # A dynamic plan otherwise allocates as it runs, which stream capture forbids. In a static plan the flag changes
        # nothing else, and it would make every consumer supply the execution context's memory.
        if min(network.get_input(0).shape) < 0:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if not request.hardware_compatible:
            config.num_compute_capabilities = 1
            target = getattr(trt.ComputeCapability, f"SM{request.sm}", trt.ComputeCapability.CURRENT)
            config.set_compute_capability(target, 0)
    timings = TIMINGS_FILENAME if request.use_timings else None
    Path(PLAN_FILENAME).write_bytes(
        loaders.engine_bytes_from_network((builder, network, parser), config, save_timing_cache=timings)
    )


if __name__ == "__main__":
    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.ERROR, False
    build_plan(msgspec.json.decode(sys.argv[1], type=Request))
