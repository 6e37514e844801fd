"""The export to be served, and the graphs, labels and templates that both bundles derive from it."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from exporter.core.boxes import Floats
from exporter.core.letterbox import to_tensor
from exporter.core.manifest import Manifest
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import CheckError
from exporter.evaluation.drift import LIMITS, find_tolerance_violations, measure_outputs
from exporter.graph.core import Array, Graph, declare_tensor
from exporter.graph.onnx_file import remove_selection
from exporter.graph.outputs import INPUT, declare_outputs
from exporter.graph.session import Session

_PROBE_IMAGE_COUNT = 2


@dataclass(frozen=True)
class SerializedEngine:
    """The file contents of an engine and its manifest."""

    plan: bytes
    manifest: bytes


@dataclass(frozen=True)
class BundleSource:
    stem: Path
    """The export's path, without a suffix."""
    model: bytes
    manifest: Manifest
    """Its `imgsz` is the size to serve at."""
    serialized_engine: SerializedEngine | None

    @property
    def name(self) -> str:
        return make_model_name(self.stem)

    def get_directory(self, target: str) -> Path:
        return get_bundle_directory(self.stem, target)

    def make_network(self) -> Graph:
        """Return the graph up to the decoded rows, with a fixed size and a dynamic batch axis.

        A fork's layers may have the batch size in a constant, which `verify_model` detects.
        """
        graph, head, size = self._load_exported_graph(), self.manifest.head, self.manifest.imgsz
        graph.inputs = [declare_tensor(INPUT, ["batch", 3, *size])]
        declare_outputs(graph, head, None, size, dynamic_size=False)
        return graph

    def verify_model(self, model: bytes, description: str) -> list[Array]:
        """Compare the last outputs of `model` with the verified graph's, and return all outputs.

        Only the summation order may differ. Quantization would amplify that, so INT8 runs on one thread,
        where the order is the same, and uses the FP32 tolerances.
        """
        precision, size = self.manifest.precision, self.manifest.imgsz
        threads, limits = (1, LIMITS["fp32"]) if precision == "int8" else (0, LIMITS[precision])
        tensor = to_tensor([make_synthetic_image(index, size) for index in range(_PROBE_IMAGE_COUNT)], size)
        expected = self._compute_reference_outputs(tensor, threads)
        try:
            outputs = Session(model, threads)({INPUT: tensor})
        except CheckError as error:
            advice = "" if self.manifest.dynamic else " A fork's layers may fix the batch size: export with --dynamic."
            raise CheckError(f"{description} cannot take {len(tensor)} images.{advice} {error}") from error
        for index in range(len(tensor)):
            actual_outputs, expected_outputs = (
                [output[index] for output in side] for side in (outputs[-len(expected) :], expected)
            )
            drift = measure_outputs(actual_outputs, expected_outputs, self.manifest.head, size)
            if violations := find_tolerance_violations(drift, limits):
                raise CheckError(f"{description} differs from the ONNX file: {violations}. Nothing was written")
        return outputs

    def _compute_reference_outputs(self, tensor: Floats, threads: int) -> list[Floats]:
        """Run the exported graph at its own batch size, repeating images to fill the last batch."""
        session = Session(self._load_exported_graph().serialize_model(), threads)
        batch = 1 if self.manifest.dynamic else self.manifest.batch_size
        batches = np.resize(tensor, (math.ceil(len(tensor) / batch), batch, *tensor.shape[1:]))
        results = [session({INPUT: batch_tensor}) for batch_tensor in batches]
        return [np.concatenate(outputs)[: len(tensor)] for outputs in zip(*results, strict=True)]

    def _load_exported_graph(self) -> Graph:
        return remove_selection(onnx.load_from_string(self.model), self.manifest)


@dataclass(frozen=True)
class Bundle:
    """The directory of generated files for one server or runtime."""

    label: str
    directory: Path
    contents: dict[str, bytes]
    notes: list[str]

    @property
    def target(self) -> str:
        """Return the bundle's name in `include`."""
        return self.label.lower()

    @property
    def files(self) -> dict[str, bytes]:
        """Return the contents by path, relative to the export's directory."""
        return {f"{self.directory.name}/{name}": data for name, data in self.contents.items()}


def make_model_name(stem: Path) -> str:
    """Return a name that is safe in a URL, a path, a config and a Kubernetes name alike."""
    words = re.findall("[A-Za-z0-9]+", stem.name)
    return "_".join(words)[:40].rstrip("_") or "model"


def get_bundle_directory(stem: Path, target: str) -> Path:
    """The original tools recognize an OpenVINO model by the suffix of its directory."""
    return stem.with_name(f"{stem.name}_openvino_model" if target == "openvino" else f"{stem.name}-{target}")


def format_label_lines(names: tuple[str, ...]) -> list[str]:
    """Return one line per class. DeepStream splits a line at a semicolon, and an empty line shifts later ids."""
    lines = (re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", name).replace(";", ",").strip() for name in names)
    return [line or str(index) for index, line in enumerate(lines)]


def make_labels_file(names: tuple[str, ...]) -> bytes:
    return "".join(f"{line}\n" for line in format_label_lines(names)).encode()


def render_template(template: str, **values: object) -> bytes:
    """Render `template` without escaping: `values` must be numbers or names from `make_model_name`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("exporter.serving"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(f"{template}.jinja").render(values).encode()
