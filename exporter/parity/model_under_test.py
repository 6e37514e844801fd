"""The model under test, as a function from an input tensor to its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from exporter.core.boxes import Floats, Size
from exporter.core.manifest import Manifest, Precision
from exporter.core.output_spec import OutputSpec
from exporter.errors import InputError
from exporter.graph.core import Graph, get_dtype, is_flat_standard_graph
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.onnx_file import OnnxFile, open_onnx
from exporter.graph.session import Session

InferenceFunction = Callable[[Floats], Floats]


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest:
    run: Callable[[Floats], list[Floats]]
    """Takes exactly `batch` images and returns every output. It must be thread-safe."""
    runtime: str
    precision: Precision
    size: Size
    batch: int
    names: tuple[str, ...] = ()
    manifest: Manifest | None = None
    file: OnnxFile | None = None
    """The ONNX file: the model itself, or the one that an engine was built from."""
    graph: Graph | None = None
    """That file's graph, or None unless `is_flat_standard_graph` accepts it."""
    run_in_polygraphy: InferenceFunction | None = None
    """Returns an engine's first output from Polygraphy's runner, as an independent check of `run`."""
    notes: list[str] = field(default_factory=list)

    @property
    def output_spec(self) -> OutputSpec | None:
        """The layout that its file or manifest declares."""
        return self.file.contract.output_spec if self.file else self.manifest.outputs if self.manifest else None

    def compute_first_output(self, tensor: Floats) -> Floats:
        return self.compute_outputs(tensor)[0]

    def compute_outputs(self, tensor: Floats) -> list[Floats]:
        """Run any number of images. They are repeated to fill the last batch."""
        slots = np.arange(-(-len(tensor) // self.batch) * self.batch) % len(tensor)
        if len(slots) == len(tensor) == self.batch:
            return self.run(tensor)
        batches = [self.run(tensor[batch_slots]) for batch_slots in slots.reshape(-1, self.batch)]
        return [np.concatenate(parts)[: len(tensor)] for parts in zip(*batches, strict=True)]


def get_graph(file: OnnxFile) -> Graph | None:
    if not is_flat_standard_graph(file.model):
        return None
    graph = Graph.from_model(file.model)
    del graph.outputs[file.num_outputs :]
    return graph.prune_unused()


def open_onnx_model(path: Path, imgsz: int | Size | None, training_size: Size) -> ModelUnderTest:
    """Open `path` without the runtime's graph rewrites. A dynamic batch is run at 2, so a second slot is checked."""
    file = open_onnx(path)
    graph, runtime, dtype = get_graph(file), "ONNX Runtime on the CPU", get_dtype(file.input)
    if file.has_fp16 and graph:  # a CPU computes FP16 graphs in FP32, and would hide both rounding and overflow
        model, runtime, dtype = (
            simulate_fp16(graph).serialize_model(),
            f"{runtime}, FP16 rounding simulated",
            np.dtype(np.float32),
        )
    else:
        model = file.model.SerializeToString()
    try:
        session = Session(model, threads=1)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error

    def run(tensor: Floats) -> list[Floats]:
        outputs = session({file.input.name: tensor.astype(dtype, copy=False)})[: file.num_outputs]
        return [np.asarray(output, np.float32) for output in outputs]

    return ModelUnderTest(
        run=run,
        runtime=runtime,
        precision=file.precision,
        size=file.resolve_input_size(imgsz or (None if file.size or file.manifest else training_size)),
        batch=file.batch or 2,
        names=file.names,
        manifest=file.manifest,
        file=file,
        graph=graph,
        notes=_describe_unchecked_parts(file),
    )


def _describe_unchecked_parts(file: OnnxFile) -> list[str]:
    if file.manifest and file.manifest.raw_outputs:
        return ["The model has no decode. Its outputs were decoded as its manifest describes"]
    has_nms = file.manifest.nms is not None if file.manifest else file.full_model is not file.model
    if has_nms and file.contract.output_spec.suppression != "top_k":
        return ["The model is checked up to its decoded rows; its own NMS is not run"]
    return []
