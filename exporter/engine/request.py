"""The request to the build process, and its outputs. Both processes use one temporary directory."""

from dataclasses import dataclass

from exporter.core.manifest import Profile
from exporter.core.output_spec import Nms

MODEL_FILENAME, PLAN_FILENAME, TIMINGS_FILENAME = "model.onnx", "model.plan", "timings"
PROGRESS_PREFIX = "progress "
"""Starts a line of output that holds a phase's name, steps done and steps in all, as JSON."""


@dataclass(frozen=True)
class Request:
    input_name: str
    profile: Profile
    workspace_bytes: int | None
    version_compatible: bool
    hardware_compatible: bool
    rtx: bool
    sm: int | None
    """The GPU's compute capability."""
    use_timings: bool
    plugin: Nms | None
    """The settings of the NMS plugin, if the model uses it."""
