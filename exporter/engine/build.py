"""Building a strongly typed engine from an ONNX model, in another process."""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from exporter.core.manifest import Engine, Profile
from exporter.core.output_spec import Nms
from exporter.core.progress import Progress
from exporter.engine.builders import Builder
from exporter.engine.options import EngineOptions
from exporter.engine.probe import make_environment
from exporter.engine.request import MODEL_FILENAME, PLAN_FILENAME, PROGRESS_PREFIX, TIMINGS_FILENAME, Request
from exporter.engine.timing_cache import TimingCache
from exporter.errors import ExporterError
from exporter.system.gpu import AMPERE_SM
from exporter.system.isolation import describe_exit


def build_engine(
    model: bytes,
    onnx_sha256: str,
    input_name: str,
    profile: Profile,
    builder: Builder,
    options: EngineOptions,
    progress: Progress,
    nms: Nms | None = None,
) -> tuple[bytes, Engine]:
    """Return a serialized plan, not yet executed, and its manifest record. `nms` is the model's built-in NMS."""
    gpu, rtx = builder.gpu, builder.is_rtx
    portable = options.hardware_compatible or (rtx and builder.runs_portable_plan)
    cache = None if rtx else TimingCache(builder, options.timing_cache)  # TensorRT-RTX times no kernels
    request = Request(
        input_name,
        profile,
        workspace_bytes=round(options.workspace * 2**30) if options.workspace else None,
        version_compatible=options.version_compatible,
        hardware_compatible=portable,
        rtx=rtx,
        sm=gpu.sm if gpu else None,
        use_timings=cache is not None,
        plugin=nms if options.nms_plugin else None,
    )
    try:
        with tempfile.TemporaryDirectory(prefix="yolo-export-") as name:
            directory = Path(name)
            (directory / MODEL_FILENAME).write_bytes(model)
            if cache and (timings := cache.load_timings()):
                (directory / TIMINGS_FILENAME).write_bytes(timings)
            _run_worker(request, builder, directory, progress)
            plan = (directory / PLAN_FILENAME).read_bytes()
            if cache and (directory / TIMINGS_FILENAME).exists():
                cache.save_timings((directory / TIMINGS_FILENAME).read_bytes())
    except OSError as error:
        raise ExporterError(f"cannot build in {tempfile.gettempdir()}: {error.strerror}") from error

    return plan, Engine(
        sha256=hashlib.sha256(plan).hexdigest(),
        onnx_sha256=onnx_sha256,
        builder=builder.name,
        builder_version=builder.version,
        gpu=gpu.name if gpu and not rtx else None,
        min_sm=gpu.sm if gpu and not portable else AMPERE_SM,
        hardware_compatible=portable,
        version_compatible=options.version_compatible,
        profile=profile,
        executed=False,
        size=len(plan),
        nms_plugin=options.nms_plugin,
    )


def _run_worker(request: Request, builder: Builder, directory: Path, progress: Progress) -> None:
    command = [sys.executable, "-m", "exporter.engine.worker", msgspec.json.encode(request).decode()]
    polygraphy_settings = {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(builder.is_rtx)), "POLYGRAPHY_AUTOINSTALL_DEPS": "0"}
    log = []
    progress("Building the engine", 0, None)
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        cwd=directory,
        env=make_environment(builder.gpu) | polygraphy_settings,
    ) as worker:
        try:
            for line in worker.stdout or ():
                if line.startswith(PROGRESS_PREFIX):
                    progress(*json.loads(line.removeprefix(PROGRESS_PREFIX)))
                elif line.strip():
                    log.append(line.strip())
        except BaseException:
            worker.kill()
            worker.wait()
            raise
    if worker.returncode:
        causes = [line for line in log if line.startswith(("[E]", "[!]"))] or log[-1:]
        failure = f"{builder.name} {builder.version} could not build the engine: it {describe_exit(worker.returncode)}"
        if any("FP32 GEMM is not supported" in cause for cause in causes):
            failure += ". On Turing, attention layers need --fp16, or TensorRT instead of TensorRT-RTX"
        raise ExporterError("\n".join([failure, *causes[:10]]))
