"""An existing ONNX file as the source of an engine, without PyTorch."""

from collections.abc import Callable

import numpy as np

from exporter.core.boxes import Floats, Size
from exporter.core.manifest import Manifest
from exporter.errors import CheckError, InputError
from exporter.evaluation.drift import find_tolerance_violations
from exporter.evaluation.known_answer import (
    find_class_mismatch,
    get_answer_limits,
    make_probe_input,
    measure_answer_drift,
    record_known_answer,
)
from exporter.export.versions import get_library_versions
from exporter.graph.core import Graph, get_dtype, is_flat_standard_graph
from exporter.graph.onnx_file import OnnxFile
from exporter.graph.session import Session


def load_or_infer_manifest(file: OnnxFile, imgsz: int | Size | None) -> Manifest:
    """Return the file's manifest after checking its known answer, or infer one for another tool's file."""
    if file.manifest is None:
        return _infer_manifest(file, file.resolve_input_size(imgsz))
    manifest = file.manifest
    rows = _compute_probe_output(file, manifest.imgsz)
    if rows.shape != (expected_shape := manifest.head.get_output_shapes(manifest.imgsz)[0]):
        problem: str | None = f"shape {list(rows.shape)}, expected {list(expected_shape)}"
    else:
        drift = measure_answer_drift(rows, manifest.known_answer, manifest.head, manifest.imgsz)
        limits = get_answer_limits(manifest)
        problem = find_tolerance_violations(drift, limits) or find_class_mismatch(
            rows, manifest, limits.objectness_logit
        )
    if problem:
        raise CheckError(f"{file.path}: probe output differs from the manifest: {problem}. Export it again")
    return manifest


def _infer_manifest(file: OnnxFile, size: Size) -> Manifest:
    graph = Graph.from_model(file.model)
    contract = file.contract
    spec = contract.output_spec
    if spec.suppression == "built_in" or (contract.rows_model and spec.suppression != "top_k"):
        raise InputError(f"{file.path} ends in another tool's NMS, which cannot be checked. Export from the checkpoint")
    graph_head = file.find_head(graph, size) if is_flat_standard_graph(file.model) else None
    file.family.check_graph(file, graph, has_standard_decode=graph_head is not None)
    head = graph_head.head if graph_head else contract.head
    rows = _compute_probe_output(file, size)
    if head is None:
        if spec.has_boxes:  # to name the cause
            file.family.check_rows(spec.get_rows(rows), size, file.path)
        raise InputError(f"{file.path}: its graph does not end in a known decode. Export from the checkpoint instead")
    if not np.isfinite(rows).all():
        raise CheckError(f"{file.path} returns NaN or infinity")
    return Manifest(
        family=head.family_name,
        task=head.task,
        names=file.names or tuple(map(str, range(head.num_classes))),
        head=head,
        batch_size=file.batch or 1,
        imgsz=size,
        dynamic=file.batch is None or file.size is None,
        precision=file.precision,
        opset=graph.opset,
        preprocessing=contract.input_spec,
        outputs=head.output_spec,
        versions=get_library_versions(),
        known_answer=record_known_answer(rows, head, size, "onnxruntime"),
    )


def _compute_probe_output(file: OnnxFile, size: Size) -> Floats:
    rows: Floats = make_onnx_predictor(file)(make_probe_input(size))[0][0]
    return rows


def make_onnx_predictor(file: OnnxFile) -> Callable[[Floats], list[Floats]]:
    """Return a function that runs `file` on ONNX Runtime for one image, whatever its batch size."""
    try:
        session = Session(file.model.SerializeToString())
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from error

    def compute_outputs(image: Floats) -> list[Floats]:
        tensor = image.repeat(file.batch or 1, axis=0).astype(get_dtype(file.input))
        return [np.asarray(output[:1], np.float32) for output in session({file.input.name: tensor})[: file.num_outputs]]

    return compute_outputs
