"""Check and build a model's TensorRT plan on the server, with the TensorRT that will load it.

The Python form loads its plan through TensorRT's Python package, as yolo-export does. Triton's TensorRT backend loads
the system's libraries, which can be another release, so the ensemble's plan goes through the system's trtexec.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from exporter.core.boxes import format_shape
from exporter.core.manifest import Engine, Manifest
from exporter.errors import CheckError, ExporterError, InputError
from exporter.evaluation.known_answer import make_probe_input
from exporter.evaluation.sanity_checks import find_output_mismatch
from exporter.graph.outputs import INPUT
from exporter.runtime.detector import Detector

ONNX_FILE, DETECTOR_PLAN, BACKEND_PLAN = "model.onnx", "model.engine", "model.plan"
TRTEXEC_DIRECTORY = "/usr/src/tensorrt/bin"
"""Searched after PATH."""
_LOG_LINE_COUNT = 10


@dataclass(frozen=True)
class PlanBuilder:
    check_plan: Callable[[Path, Manifest], None]
    """Raises `ExporterError` unless the plan loads and reproduces the manifest's probe output."""
    build_plan: Callable[[Path, Path, Manifest, Engine], None]
    """Builds the ONNX file at the first path into the second, with the `Engine`'s profile and options."""


class _TrtexecOutput(msgspec.Struct):
    dimensions: str
    values: list[float]


def _check_with_detector(plan_path: Path, manifest: Manifest) -> None:
    Detector(plan_path, imgsz=manifest.imgsz)  # loading runs the probe input


def _build_with_exporter(onnx_path: Path, plan_path: Path, manifest: Manifest, engine: Engine) -> None:
    """Build the plan and its manifest with yolo-export, which compares the plan with the ONNX file."""
    command = ["yolo-export", f"--weights={onnx_path}", "--include=engine", f"--output-dir={plan_path.parent}"]
    command += [f"--{name}-shape={format_shape(shape)}" for name, shape in vars(engine.profile).items()]
    if engine.nms_plugin:
        command.append("--nms-plugin")
    if engine.hardware_compatible:
        command.append("--hardware-compatible")
    _run_command(command)
    (output_path,) = plan_path.parent.glob("*.engine")  # TensorRT-RTX's is model.rtx.engine
    Path(f"{output_path}.json").replace(f"{plan_path}.json")
    output_path.replace(plan_path)


def _check_with_trtexec(plan_path: Path, manifest: Manifest) -> None:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.bin"), Path(directory, "output.json")
        make_probe_input(manifest.imgsz).tofile(input_path)
        command = [_find_trtexec(), f"--loadEngine={plan_path}", "--warmUp=0", "--duration=0", "--iterations=1"]
        command += [f"--loadInputs={INPUT}:{input_path}", f"--exportOutput={output_path}"]
        if manifest.dynamic:
            command.append(f"--shapes={INPUT}:{format_shape((1, *manifest.imgsz))}")
        if manifest.engine and manifest.engine.version_compatible:
            command.append("--versionCompatible")
        _run_command(command)
        try:
            (output,) = msgspec.json.decode(output_path.read_bytes(), type=tuple[_TrtexecOutput])
            rows = np.array(output.values, np.float32).reshape([int(size) for size in output.dimensions.split("x")])
        except (OSError, ValueError, msgspec.DecodeError) as error:  # NaN and infinity are not valid JSON
            raise CheckError(f"{plan_path}: trtexec did not write one finite output tensor: {error}") from error
    if mismatch := find_output_mismatch(rows[0], manifest):
        raise CheckError(f"{plan_path}: probe output differs from the manifest: {mismatch}")


def _build_with_trtexec(onnx_path: Path, plan_path: Path, manifest: Manifest, engine: Engine) -> None:
    command = [_find_trtexec(), f"--onnx={onnx_path}", f"--saveEngine={plan_path}"]
    command += ["--stronglyTyped", "--noTF32", "--skipInference"]
    if manifest.dynamic:  # trtexec rejects shapes for a static model
        command += [f"--{name}Shapes={INPUT}:{format_shape(shape)}" for name, shape in vars(engine.profile).items()]
    if engine.hardware_compatible:
        command.append("--hardwareCompatibilityLevel=ampere+")
    _run_command(command)
    _check_with_trtexec(plan_path, manifest)


def _find_trtexec() -> str:
    path = shutil.which("trtexec") or shutil.which("trtexec", path=TRTEXEC_DIRECTORY)
    if path is None:
        raise InputError(f"trtexec is neither on PATH nor in {TRTEXEC_DIRECTORY}. Add TensorRT's bin directory to PATH")
    return path


def _run_command(command: Sequence[str]) -> None:
    """Raise `ExporterError` with the error lines of the command's log, or else its last lines, if it fails."""
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode:
        lines = result.stdout.splitlines()
        causes = [line for line in lines if "[E]" in line][:_LOG_LINE_COUNT] or lines[-_LOG_LINE_COUNT:]
        raise ExporterError("\n".join([f"{command[0]} exited with status {result.returncode}:", *causes]))


PLAN_BUILDERS = {
    DETECTOR_PLAN: PlanBuilder(_check_with_detector, _build_with_exporter),
    BACKEND_PLAN: PlanBuilder(_check_with_trtexec, _build_with_trtexec),
}
"""By the plan's file name."""
