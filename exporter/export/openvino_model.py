"""The model in OpenVINO's own format. An INT8 model is rewritten so that it is right on any CPU."""

import ast
import tempfile
from dataclasses import replace
from pathlib import Path

import openvino
import yaml

from exporter.core.manifest import METADATA_KEY, Manifest
from exporter.core.synthetic_images import make_synthetic_image
from exporter.errors import CheckError
from exporter.evaluation.known_answer import record_known_answer
from exporter.evaluation.sanity_checks import find_output_mismatch
from exporter.graph.core import Graph
from exporter.graph.fp32 import convert_to_fp32
from exporter.graph.onnx_file import OnnxFile
from exporter.graph.outputs import INPUT
from exporter.graph.session import Session
from exporter.graph.top_k import ROWS_TENSOR
from exporter.graph.uint8_input import prepend_uint8_input, remove_uint8_input
from exporter.runtime.cpu.passes.hoist_quantization import hoist_quantization
from exporter.runtime.cpu.passes.unsigned_activations import make_unsigned
from exporter.serving.bundle_source import Bundle, get_bundle_directory, make_model_name


def make_openvino_bundle(file: OnnxFile, manifest: Manifest, stem: Path) -> Bundle:
    name = make_model_name(stem)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{name}.xml")
        try:
            model = openvino.Core().read_model(_convert_graph(Graph.from_model(file.full_model), manifest))
            openvino.save_model(model, path, compress_to_fp16=False)
            _check_model(path, file, manifest)
        except RuntimeError as error:
            raise CheckError(f"OpenVINO cannot convert or run {file.path}: {error}. Nothing was written") from error
        contents = {entry.name: entry.read_bytes() for entry in sorted(Path(directory).iterdir())}
    metadata = {
        entry.key: entry.value if entry.key == "task" else ast.literal_eval(entry.value)
        for entry in file.full_model.metadata_props
        if not entry.key.startswith(METADATA_KEY)
    }
    contents |= dict.fromkeys((f"{name}.yaml", "metadata.yaml"), yaml.safe_dump(metadata).encode())
    notes = [f"Run by OpenVINO {openvino.__version__.partition('-')[0]} on this CPU against the ONNX file"]
    return Bundle("OpenVINO", get_bundle_directory(stem, "openvino"), contents, notes)


def _convert_graph(graph: Graph, manifest: Manifest) -> bytes:
    """The rewrites expect the network's float input, so the nodes for a uint8 input are put back after them."""
    spec = manifest.preprocessing
    graph = convert_to_fp32(remove_uint8_input(graph, spec) if spec.dtype == "uint8" else graph)
    if manifest.precision == "int8":
        graph = hoist_quantization(make_unsigned(graph, spec.min_value))
    return (prepend_uint8_input(graph, spec) if spec.dtype == "uint8" else graph).serialize_model()


def _check_model(path: Path, file: OnnxFile, manifest: Manifest) -> None:
    """Run the stored model on a synthetic image, and compare its decoded rows with the ONNX file's."""
    model, spec, size = openvino.Core().read_model(path), manifest.preprocessing, manifest.imgsz
    images, rows_tensor = [make_synthetic_image(0, size)] * manifest.batch_size, manifest.outputs.names[0]
    if manifest.has_selection and not manifest.raw_outputs:
        rows_tensor = ROWS_TENSOR if manifest.ends_in_top_k else rows_tensor
        model.add_outputs(rows_tensor)
    outputs = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(spec.make_input(images, size))
    rows = manifest.head.decode_batch(outputs.to_tuple())[0][0] if manifest.raw_outputs else outputs[rows_tensor][0]
    expected = Session(file.model.SerializeToString())({INPUT: spec.make_tensor(images, size)})[0][0]
    answer = record_known_answer(expected, manifest.head, size, "onnxruntime")
    if problem := find_output_mismatch(rows, replace(manifest, known_answer=answer)):
        raise CheckError(f"the OpenVINO model differs from the ONNX file: {problem}. Nothing was written")
