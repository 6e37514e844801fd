"""How to feed and read an ONNX file or an engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from exporter.core.head import Head
from exporter.core.input_spec import InputSpec
from exporter.core.manifest import Manifest
from exporter.core.output_spec import OutputSpec

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class ModelContract:
    """From its manifest, or inferred by a family."""

    family: str
    task: str
    input_spec: InputSpec
    output_spec: OutputSpec
    head: Head | None
    """None if only probing the graph can tell."""
    rows_model: "onnx.ModelProto | None" = None
    """Of another tool's file that ends in a selection: the model up to the rows that `output_spec` describes."""

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "ModelContract":
        return cls(
            manifest.family, manifest.task, manifest.preprocessing.to_float_input(), manifest.outputs, manifest.head
        )
