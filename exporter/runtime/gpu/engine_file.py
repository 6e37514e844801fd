"""An engine file with its manifest, and whether this machine can run it. Nothing here needs TensorRT."""

import hashlib
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from exporter.core.boxes import format_shape
from exporter.core.class_names import parse_stored_names
from exporter.core.manifest import Engine, Manifest
from exporter.errors import InputError
from exporter.system.cuda_packages import LABELS, check_driver_version, get_tensorrt_cuda_version
from exporter.system.gpu import Gpu

_RTX_MAGIC = b"vtrt"


@dataclass(frozen=True)
class EngineFile:
    path: Path
    plan: bytes
    manifest: Manifest | None
    """None for another tool's engine."""
    header: dict[str, Any] = field(default_factory=dict)
    """The JSON object that the `ultralytics` package writes in front of the plan."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.manifest.names if self.manifest else parse_stored_names(self.header.get("names"))

    @property
    def record(self) -> Engine | None:
        return self.manifest.engine if self.manifest else None

    @property
    def package(self) -> str:
        """The TensorRT package that can load the plan."""
        if self.record:
            return self.record.builder
        return "tensorrt-rtx" if self.plan.startswith(_RTX_MAGIC) else "tensorrt"

    @property
    def label(self) -> str:
        return LABELS[self.package]

    @property
    def onnx_path(self) -> Path:
        """The path that its ONNX file was written to."""
        return self.path.with_name(self.path.stem.removesuffix(".rtx") + ".onnx")

    def make_rebuild_error(self, cause: str) -> InputError:
        arguments = ["yolo-export", "--weights", str(self.onnx_path), "--include", "engine"]
        if record := self.record:
            if record.profile.min != record.profile.max:
                arguments += [f"--{name}-shape={format_shape(shape)}" for name, shape in vars(record.profile).items()]
            arguments += ["--nms-plugin"] * record.nms_plugin
        return InputError(f"{self.path} {cause}. Build it again, on this machine: {shlex.join(arguments)}")

    def check_gpu(self, gpu: Gpu) -> None:
        """Raise `InputError` if the driver is too old, or the plan is for another GPU.

        TensorRT-RTX decides the latter for its portable plans, when it loads one.
        """
        check_driver_version(self.package, get_tensorrt_cuda_version(self.package), gpu)
        record = self.record
        if record is None or record.target_sms:
            return
        mismatch = f"was built for {record.describe_target()}, and this GPU is {gpu.name} (SM {gpu.sm})"
        if not (gpu.sm >= record.min_sm if record.hardware_compatible else gpu.sm == record.min_sm):
            raise self.make_rebuild_error(mismatch)
        if record.hardware_compatible and not gpu.supports_hardware_compatibility:
            raise self.make_rebuild_error(f"{mismatch}: a Jetson does not support hardware-compatible plans")

    def check_version(self, installed: str) -> None:
        """Raise `InputError` if the plan needs another TensorRT. TensorRT-RTX checks this itself on loading."""
        record = self.record
        if record is None or record.builder == "tensorrt-rtx":
            return
        built, current_gpu = _parse_version(record.builder_version), _parse_version(installed)
        if not (current_gpu >= built if record.version_compatible else current_gpu == built):
            raise self.make_rebuild_error(
                f"was built with TensorRT {record.builder_version}, and this is TensorRT {installed}"
            )


def open_engine(path: Path) -> EngineFile:
    manifest_path = Path(f"{path}.json")
    try:
        header, plan = _split_header(path.read_bytes(), path)
        file = EngineFile(
            path,
            plan,
            Manifest.from_json(manifest_path.read_bytes(), manifest_path) if manifest_path.exists() else None,
            header,
        )
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    if file.manifest and not file.record:
        raise file.make_rebuild_error(f"is not described by {manifest_path}, which is an ONNX file's manifest")
    if file.record and len(plan) < file.record.size:
        raise file.make_rebuild_error(
            f"is truncated: it has {len(plan):,} bytes of the {file.record.size:,} that were built"
        )
    if file.record and (digest := hashlib.sha256(plan).hexdigest()) != file.record.sha256:
        raise file.make_rebuild_error(
            f"is damaged or was replaced: its SHA-256 starts {digest[:12]}, "
            f"and {manifest_path} says {file.record.sha256[:12]}"
        )
    if not plan:
        raise file.make_rebuild_error("is empty")
    return file


def _split_header(data: bytes, path: Path) -> tuple[dict[str, Any], bytes]:
    """Return the JSON object that follows a 4-byte length, if there is one, and the plan."""
    end = 4 + int.from_bytes(data[:4], "little")
    if data[4:6] != b'{"' or end > len(data):
        return {}, data
    try:
        return msgspec.json.decode(data[4:end], type=dict[str, Any]), data[end:]
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: the JSON header in front of its plan is damaged ({error})") from error


def _parse_version(version: str) -> list[int]:
    """Return major, minor, patch and build. A suffix such as .post1 is ignored."""
    return [int(part) for part in version.split(".")[:4] if part.isdigit()]
