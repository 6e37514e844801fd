"""What a model file holds, and whether it can run on this machine."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from exporter.engine.probe import PROBE_TIMEOUT
from exporter.errors import InputError
from exporter.system.isolation import ChildProcessFailure, call_in_subprocess

ModelFormat = Literal["checkpoint", "onnx", "engine"]
_FORMATS: dict[str, ModelFormat] = {
    ".pt": "checkpoint",
    ".pth": "checkpoint",
    ".onnx": "onnx",
    ".engine": "engine",
    ".plan": "engine",
}


@dataclass(frozen=True)
class TensorReport:
    name: str | None
    dtype: str | None
    """None, like `name`, where the manifest of an engine from another tool's ONNX file does not record it."""
    shape: tuple[int | None, ...]
    """None is a dynamic axis."""


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """A field is None or empty where the file does not record it."""

    path: str
    format: ModelFormat
    size: int
    sha256: str
    task: str | None = None
    names: tuple[str, ...] = ()
    inputs: tuple[TensorReport, ...] = ()
    outputs: tuple[TensorReport, ...] = ()
    precision: str | None = None
    provenance: tuple[str, ...] = ()
    verification: tuple[str, ...] = ()
    """What was verified at export. Empty if nothing was."""
    can_run: bool | None = None
    """None if only loading the plan would tell."""
    runtime: str | None = None
    """What would run it here."""
    cause: str | None = None
    """Why `can_run` is not True."""
    manifest: dict[str, Any] | None = None


def describe_model(model: str | os.PathLike[str]) -> ModelReport:
    """Describe a .pt, .onnx or .engine file, or raise `InputError` if it cannot be read.

    No code in the file is executed: a checkpoint is not unpickled, and a plan is not deserialized.
    """
    path = Path(model)
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: unknown model format. Give a .pt, .onnx or .engine file")
    reports: list[ModelReport] = []
    try:
        call_in_subprocess(_run_inspection, path.absolute(), on_message=reports.append, timeout=PROBE_TIMEOUT)
    except ChildProcessFailure as error:
        if not reports:
            raise InputError(f"{path} cannot be read: {error}. Run yolo-info alone to check this machine") from error
        reports.append(replace(reports[-1], can_run=False, cause=str(error)))
    return replace(reports[-1], path=str(path))


def _run_inspection(send: Callable[[ModelReport], None], path: Path) -> None:
    from exporter.info.model_inspection import inspect_model

    inspect_model(send, path, _FORMATS[path.suffix.lower()])
