"""Engine build options. The precision is not one: it is that of the ONNX file."""

from dataclasses import dataclass
from pathlib import Path

from exporter.core.boxes import Shape, format_shape
from exporter.core.manifest import Profile
from exporter.core.shape_limits import check_input_shape
from exporter.errors import InputError

DEFAULT_MAX_BATCH = 8


@dataclass(frozen=True)
class EngineOptions:
    device: str | None = None
    min_shape: Shape | None = None
    opt_shape: Shape | None = None
    max_shape: Shape | None = None
    workspace: float | None = None
    """GiB of scratch memory that a layer may use. TensorRT's default is the whole GPU."""
    version_compatible: bool = False
    hardware_compatible: bool = False
    nms_plugin: bool = False
    """End the model in NMS, and give the engine our kernel for it instead of TensorRT's layer."""
    timing_cache: Path | None = None
    """The default is one file per TensorRT version and GPU model in the user's cache folder."""

    def __post_init__(self) -> None:
        for flag, shape in self._get_shapes_by_flag().items():
            check_input_shape(shape[1:], shape[0], flag)

    def _get_shapes_by_flag(self) -> dict[str, Shape]:
        shapes = {"--min-shape": self.min_shape, "--opt-shape": self.opt_shape, "--max-shape": self.max_shape}
        return {flag: shape for flag, shape in shapes.items() if shape}

    def resolve_profile(self, shape: Shape, stride: int, *, free_batch: bool, free_size: bool) -> Profile:
        """Return the shapes to build for. Omitted ones follow `shape`, the export's, extended to contain the others."""
        batch, height, width = shape
        is_dynamic = (free_batch, free_size, free_size)
        check_input_shape((height, width), batch)
        for flag, length in self._get_shapes_by_flag().items():
            if any(length[axis] != shape[axis] for axis in range(3) if not is_dynamic[axis]):
                raise InputError(
                    f"{flag} differs from the model's fixed shape {format_shape(shape)}. Export with --dynamic"
                )
            if length[1] % stride or length[2] % stride:
                raise InputError(f"{flag} {format_shape(length)}: height and width must be multiples of {stride}")
        min_shape = (1 if free_batch else batch, stride if free_size else height, stride if free_size else width)
        max_shape = (DEFAULT_MAX_BATCH if free_batch and batch == 1 else batch, height, width)
        default_shape = _get_max_shape(shape, self.min_shape or shape)
        opt = self.opt_shape or _get_min_shape(default_shape, self.max_shape or default_shape)
        profile = Profile(self.min_shape or min_shape, opt, self.max_shape or _get_max_shape(max_shape, opt))
        if _get_min_shape(profile.min, opt) != profile.min or _get_max_shape(profile.max, opt) != profile.max:
            shapes = ", ".join(map(format_shape, vars(profile).values()))
            raise InputError(f"the shapes must not shrink from min to opt to max: {shapes}")
        check_input_shape(profile.max[1:], profile.max[0], "--max-shape")
        return profile


def _get_min_shape(first: Shape, second: Shape) -> Shape:
    return min(first[0], second[0]), min(first[1], second[1]), min(first[2], second[2])


def _get_max_shape(first: Shape, second: Shape) -> Shape:
    return max(first[0], second[0]), max(first[1], second[1]), max(first[2], second[2])
