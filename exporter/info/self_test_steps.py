"""The self-test's steps for one precision, in its child process."""

import shutil
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from exporter.data.images import find_images, read_image
from exporter.demo import get_exported_demo
from exporter.demo.dataset import unpack_demo
from exporter.engine.builders import NoBuilderError, choose_builder
from exporter.errors import CheckError
from exporter.export import EngineOptions, Int8, export
from exporter.info.self_test import StepResult
from exporter.runtime import Detector, benchmark
from exporter.runtime.timing import END_TO_END_STAGE

_BENCHMARK_SECONDS = 1
_MAX_LOST_FRACTION = 0.25
"""Eight held-out images can show only a gross loss. The gate then applies its usual limits to all the images."""
_TORCH_MISSING_MESSAGE = "PyTorch is not installed"


class _StepSkipped(Exception):
    """This machine cannot run the step."""


class _StepInconclusive(Exception):
    """The demo's images are too few for a verdict."""


class SelfTestSteps:
    def __init__(self, send: Callable[[str | StepResult], None], precision: str, directory: Path) -> None:
        """`send` takes each step's name when it starts, and then its result."""
        self._send, self._precision, self._directory = send, precision, directory
        self._weights, self._images = unpack_demo(directory)
        self._models: dict[str, Path] = {}

    def run_steps(self) -> None:
        self._run_step("export", self._export_model)
        if "ONNX" not in self._models:
            self._models["ONNX"] = Path(shutil.copy(get_exported_demo(self._precision), self._directory))
        for kind in ("ONNX", "engine"):
            if kind == "engine":
                self._run_step("build engine", self._build_engine)
            self._run_step(f"run {kind}", partial(self._time_model, kind))
            self._run_step(f"gate {kind}", partial(self._gate_model, kind))

    def _run_step(self, action: str, step: Callable[[], str]) -> None:
        name, start = f"{self._precision.upper()}: {action}", time.perf_counter()
        self._send(name)
        try:
            details = step()
            self._send(StepResult(name, "passed", details, time.perf_counter() - start))
        except _StepSkipped as reason:
            self._send(StepResult(name, "skipped", str(reason)))
        except _StepInconclusive as reason:
            self._send(StepResult(name, "inconclusive", str(reason), time.perf_counter() - start))
        except Exception as error:  # an unexpected exception is what a bug report is for
            self._send(StepResult(name, "failed", f"{type(error).__name__}: {error}", time.perf_counter() - start))

    def _export_model(self) -> str:
        if find_spec("torch") is None:
            raise _StepSkipped(f"{_TORCH_MISSING_MESSAGE}, so the packaged ONNX file is used")
        int8 = Int8(calib=self._images, max_lost=_MAX_LOST_FRACTION) if self._precision == "int8" else None
        report = export(self._weights, fp16=not int8, int8=int8, include=["onnx"])
        self._models["ONNX"] = report.onnx
        assert report.manifest.verification
        return f"worst score error {report.manifest.verification.drift.score:.2g} against PyTorch"

    def _build_engine(self) -> str:
        try:
            choose_builder(EngineOptions())
        except NoBuilderError as error:
            raise _StepSkipped(str(error)) from None
        report = export(self._models["ONNX"])
        record = report.manifest.engine
        assert report.engine and record
        built = f"{record.builder} {record.builder_version} for {record.describe_target()}"
        if not record.executed:
            return f"{built}; built only"
        self._models["engine"] = report.engine
        return (
            f"{built}; layers: {', '.join(f'{len(names)} {precision}' for precision, names in record.layers.items())}"
        )

    def _time_model(self, kind: str) -> str:
        detector = Detector(self._get_model(kind))
        images = list(map(read_image, find_images(self._images).images))
        detection_count = sum(map(len, detector.detect_batch(images)))
        if not detection_count:
            raise CheckError(f"{detector.backend} detects nothing in {len(images)} images")
        timing = benchmark(detector, images[:1], _BENCHMARK_SECONDS)
        speed = f"latency {1000 * timing.stages[END_TO_END_STAGE].p50:.2f} ms, {timing.images_per_second:.0f} images/s"
        return f"{detector.backend}: {speed}; {detection_count} detections in {len(images)} images"

    def _gate_model(self, kind: str) -> str:
        model = self._get_model(kind)
        if find_spec("torch") is None:
            raise _StepSkipped(_TORCH_MISSING_MESSAGE)
        from exporter.parity.job import check_parity
        from exporter.parity.verdict import DETECTIONS, MAP

        # INT8 costs the demo model about as much mAP as the gate allows, so that stage would test the sample instead.
        data = self._weights.with_name("data.yaml") if self._precision == "fp16" else None
        verdict = check_parity(self._weights, model, data=data, source=None if data else self._images)
        if verdict.status == "inconclusive":
            raise _StepInconclusive(verdict.headline)
        if not verdict.passed:
            problems = [problem for stage in verdict.stages for problem in stage.problems]
            raise CheckError("; ".join([verdict.headline, *problems]))
        summaries = [stage.summary for stage in (verdict[DETECTIONS], verdict[MAP]) if stage.status == "passed"]
        return f"{verdict.runtime}: {'; '.join(summaries)}"

    def _get_model(self, kind: str) -> Path:
        if kind not in self._models:
            raise _StepSkipped("no engine runs here")
        return self._models[kind]
