"""Exporting, building, running, timing and gating the demo model, as far as this machine can."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from exporter.core.progress import Progress, ignore_progress
from exporter.info.machine import MachineReport, describe_machine
from exporter.system.isolation import ChildProcessFailure, call_in_subprocess

_TIMEOUT = 1800
"""In seconds, for each precision. TensorRT takes minutes to build on a Jetson."""


@dataclass(frozen=True)
class StepResult:
    name: str
    status: Literal["passed", "failed", "inconclusive", "skipped"]
    details: str
    seconds: float | None = None


@dataclass(frozen=True)
class SelfTestReport:
    passed: bool
    """At least one step passed, and none failed."""
    machine: MachineReport
    steps: tuple[StepResult, ...]


def run_self_test(progress: Progress = ignore_progress) -> SelfTestReport:
    """Work in a temporary directory with an empty cache. A step that fails or crashes is reported, never raised."""
    progress("Starting each runtime", 0, None)
    machine = describe_machine()
    steps = tuple(step for precision in ("fp16", "int8") for step in _test_precision(precision, progress))
    statuses = {step.status for step in steps}
    return SelfTestReport("passed" in statuses and "failed" not in statuses, machine, steps)


def _test_precision(precision: str, progress: Progress) -> list[StepResult]:
    results: list[StepResult] = []
    started = [f"{precision.upper()}: start"]

    def record_message(message: str | StepResult) -> None:
        if isinstance(message, str):
            started.append(message)
            progress(message, 0, None)
        else:
            results.append(message)

    with tempfile.TemporaryDirectory(prefix="yolo-export-") as directory:
        environment = os.environ | {"XDG_CACHE_HOME": directory}
        try:
            call_in_subprocess(
                _run_steps,
                precision,
                Path(directory),
                on_message=record_message,
                environment=environment,
                timeout=_TIMEOUT,
            )
        except ChildProcessFailure as error:
            results.append(StepResult(started[-1], "failed", str(error)))
    return results


def _run_steps(send: Callable[[str | StepResult], None], precision: str, directory: Path) -> None:
    from exporter.info.self_test_steps import SelfTestSteps

    SelfTestSteps(send, precision, directory).run_steps()
