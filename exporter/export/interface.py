"""The input and the outputs that another runtime needs: uint8 images, and heads without their decode."""

from dataclasses import dataclass, replace

import numpy as np
import onnx

from exporter.core.manifest import Manifest
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import CheckError, InputError
from exporter.graph.core import Graph
from exporter.graph.outputs import INPUT
from exporter.graph.raw_heads import remove_decode, restore_decode
from exporter.graph.session import Session
from exporter.graph.uint8_input import prepend_uint8_input

INPUT_TYPES = ("float32", "uint8")


@dataclass(frozen=True)
class Interface:
    input_type: str = "float32"
    raw_heads: bool = False

    def __post_init__(self) -> None:
        if self.input_type not in INPUT_TYPES:
            raise InputError(f"input must be one of {', '.join(INPUT_TYPES)}, got {self.input_type!r}")

    @property
    def flags(self) -> str:
        """The flags that select it, or an empty string for the default."""
        return " ".join(
            flag
            for flag, is_set in (("--input uint8", self.input_type == "uint8"), ("--raw-heads", self.raw_heads))
            if is_set
        )


def apply_interface(
    model: onnx.ModelProto, manifest: Manifest, interface: Interface
) -> tuple[onnx.ModelProto, Manifest]:
    """Return the verified `model` with `interface`, and its manifest. The new nodes are run and checked."""
    if not interface.flags:
        return model, manifest
    graph = Graph.from_model(model)
    if interface.input_type == "uint8":
        manifest = replace(manifest, preprocessing=manifest.preprocessing.to_uint8_input())
        graph = prepend_uint8_input(graph, manifest.preprocessing)
    if interface.raw_heads:
        graph = remove_decode(graph, manifest.outputs.logit_tensors)
        manifest = replace(manifest, raw_outputs=tuple(output.name for output in graph.outputs))
    result = graph.to_model()
    onnx.checker.check_model(result, full_check=True)
    _verify_interface(
        restore_decode(Graph.from_model(result), manifest) if interface.raw_heads else graph, model, manifest
    )
    return result, manifest


def _verify_interface(graph: Graph, original: onnx.ModelProto, manifest: Manifest) -> None:
    """The layers and their input values are the same, so on one thread the outputs must be too."""
    spec, size = manifest.preprocessing, manifest.imgsz
    images = [make_synthetic_image(index, size) for index in range(manifest.batch_size)]
    actual = Session(graph.serialize_model(), threads=1)({INPUT: spec.make_input(images, size)})
    expected = Session(original.SerializeToString(), threads=1)({INPUT: spec.make_tensor(images, size)})
    for output, actual_values, expected_values in zip(graph.outputs, actual, expected, strict=True):
        if not np.allclose(actual_values, expected_values, rtol=1e-5, atol=1e-5):
            error = np.abs(actual_values - expected_values).max()
            raise CheckError(f"{output.name} changed by {error:.3g} with the new input or outputs. Nothing was written")
