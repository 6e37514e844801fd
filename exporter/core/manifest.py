"""The versioned record of an export. docs/formats.md describes each field."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from exporter.core.boxes import Shape, Size, format_shape
from exporter.core.head import Head
from exporter.core.input_spec import InputSpec
from exporter.core.output_spec import Nms, OutputSpec
from exporter.core.registry import DEFAULT_FAMILY, DEFAULT_TASK, FAMILIES, TASKS
from exporter.errors import InputError

FORMAT_VERSION = 1
METADATA_KEY = "yolo_export"
"""The ONNX metadata entry that holds the manifest."""
RTX_PORTABLE_SMS = (80, 86, 89, 120)

Precision = Literal["fp32", "fp16", "int8"]


@dataclass(frozen=True)
class Origin:
    """The checkpoint that was exported, and which of its two sets of weights."""

    file: str
    sha256: str
    weights: Literal["ema", "model"]
    weights_sha256: str | None = None
    """Of the tensors alone, which stay the same when the file is saved again without its optimizer."""


@dataclass(frozen=True)
class Drift:
    """The error of an output against its reference: the worst row, and for centers also the mean."""

    centre_cells: float
    mean_centre_cells: float
    size_ratio: float
    score: float
    raw_ratio: float = 0
    """Of mask coefficients, prototypes or a classifier's logits, relative to the largest of them. Of a keypoint,
    relative to its box. Of an angle, relative to pi."""
    objectness_logit: float = 0
    """Of objectness, or else the best class score, as a logit, which does not hide an error near a score of zero."""
    class_logit: float = 0
    """The same for the worst class."""


@dataclass(frozen=True)
class Verification:
    """The comparison of the ONNX file with PyTorch."""

    synthetic_images: int
    user_images: int
    shapes: tuple[Shape, ...]
    drift: Drift
    round_trip_px: float | None = None
    """The worst error of a training target that was encoded and then decoded by the graph."""


@dataclass(frozen=True)
class Agreement:
    """The agreement of an INT8 graph with the float model on held-out images."""

    images: int
    detections: int
    lost: int
    extra: int
    map_fp32: float | None = None
    map_int8: float | None = None
    max_lost: int | None = None
    """The budget for `lost`, if there was one. The same goes for `max_map_drop`."""
    max_map_drop: float | None = None


@dataclass(frozen=True)
class Layer:
    """The convolutions that read one tensor, with their fractions of the multiply-adds and of INT8's error."""

    names: tuple[str, ...]
    multiply_adds: float
    sensitivity: float
    int8: bool


@dataclass(frozen=True)
class Quantization:
    int8_share: float
    """Of the multiply-adds."""
    calibration_images: int
    qat_steps: int
    held_out: Agreement
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class KnownAnswer:
    """Some output rows for the first synthetic image: cx, cy, w, h, any objectness, and one class's score."""

    computed_by: Literal["pytorch", "onnxruntime"]
    input_sha256: str
    rows: tuple[int, ...]
    class_ids: tuple[int, ...]
    values: tuple[tuple[float, ...], ...]
    detections: tuple[tuple[float, float, float, float, float, int], ...] = ()
    """Of a model that ends in a selection and shows no rows, the first detections: corners, confidence and class."""
    logits: tuple[float, ...] = ()
    """Of a classifier, which has no rows, its output for `class_ids`."""
    mean_class_logits: tuple[float, ...] = ()
    """By class. `values` has one class per row, and so would hide a change in any other."""


@dataclass(frozen=True)
class Profile:
    """The input shapes that an engine accepts, and the one it is tuned for."""

    min: Shape
    opt: Shape
    max: Shape

    def format_range(self) -> str:
        return " to ".join(map(format_shape, dict.fromkeys([self.min, self.max])))


@dataclass(frozen=True)
class Engine:
    sha256: str
    onnx_sha256: str
    builder: Literal["tensorrt", "tensorrt-rtx"]
    builder_version: str
    gpu: str | None
    """The GPU it was built on, where that matters."""
    min_sm: int
    hardware_compatible: bool
    version_compatible: bool
    profile: Profile
    executed: bool
    size: int = 0
    """Of the plan, in bytes."""
    nms_plugin: bool = False
    drift: Drift | None = None
    """From its reference, if it was executed and shows its rows."""
    detections_compared: int = 0
    """If it was executed and ends in NMS: how many confident detections its reference had."""
    layers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """If it was executed: the names of the layers that TensorRT made, by the precision that each got."""
    target_sms: tuple[int, ...] = ()
    """Of a portable TensorRT-RTX plan: the compute capabilities that it is for. The last includes all later ones."""

    def __post_init__(self) -> None:
        if self.builder == "tensorrt-rtx" and self.hardware_compatible and not self.target_sms:
            object.__setattr__(self, "target_sms", RTX_PORTABLE_SMS)

    def describe_target(self) -> str:
        if self.target_sms:
            return f"SM {', '.join(map(str, self.target_sms[:-1]))}, and {self.target_sms[-1]} or later"
        if self.hardware_compatible:
            return f"SM {self.min_sm} and later"
        return f"{self.gpu} (SM {self.min_sm})" if self.gpu else f"SM {self.min_sm}"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    family: str = DEFAULT_FAMILY
    task: str = DEFAULT_TASK
    names: tuple[str, ...]
    head: Head
    batch_size: int
    imgsz: Size
    dynamic: bool
    precision: Precision
    fp32_layers: tuple[str, ...] = ()
    """Layers of an FP16 graph that stay in FP32 because they could overflow."""
    fp32_lead: int = 0
    """How many of its first blocks stay in FP32 because the network amplifies their rounding."""
    quantisation: Quantization | None = None
    opset: int
    nms: Nms | None = None
    preprocessing: InputSpec = field(default_factory=InputSpec)
    outputs: OutputSpec
    raw_outputs: tuple[str, ...] = ()
    """If the file has no decode: its outputs, which are those of the network. Decoding them gives `outputs`."""
    checkpoint: Origin | None = None
    versions: dict[str, str]
    verification: Verification | None = None
    known_answer: KnownAnswer
    engine: Engine | None = None

    @property
    def ends_in_top_k(self) -> bool:
        return self.outputs.suppression == "top_k"

    @property
    def has_selection(self) -> bool:
        """Whether the model outputs detections, after NMS or a top-k selection, in place of the rows of `outputs`."""
        return self.nms is not None or self.ends_in_top_k

    @property
    def has_custom_interface(self) -> bool:
        """Whether the file takes uint8 or returns raw heads, for another runtime."""
        return self.preprocessing.dtype != "float32" or bool(self.raw_outputs)

    def get_default_thresholds(self) -> Nms:
        return self.nms or self.outputs.default_thresholds

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> "Manifest":
        """Read a manifest. `source` names where it came from, for errors."""
        try:
            header = msgspec.json.decode(text, type=_Header)
            if (version := header.format_version) > FORMAT_VERSION:
                raise InputError(
                    f"{source}: its manifest has format {version}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade yolo-export"
                )
            if header.family not in FAMILIES.references or header.task not in TASKS.references:
                raise InputError(
                    f"{source}: its manifest has family={header.family!r} and task={header.task!r}, which this "
                    "release does not support. Upgrade yolo-export"
                )
            content = msgspec.json.decode(text)
            head = content["head"] = msgspec.convert(content.get("head"), FAMILIES[header.family].head_type)
            content.setdefault("outputs", msgspec.to_builtins(head.output_spec))  # release 0.1.0 records none
            return msgspec.convert(content, cls, dec_hook=lambda _, value: value)
        except msgspec.DecodeError as error:
            raise InputError(f"{source}: its manifest is damaged ({error}). Export it again") from error


@dataclass(frozen=True)
class _Header:
    format_version: int
    family: str = DEFAULT_FAMILY
    task: str = DEFAULT_TASK
