"""Opening an ONNX file, ours or another tool's, and establishing how to feed and read it."""

import ast
import logging
from dataclasses import dataclass, replace
from graphlib import CycleError
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from exporter.core.boxes import Size
from exporter.core.family import Family
from exporter.core.head import GraphHead
from exporter.core.input_spec import GRAYSCALE_NOTE
from exporter.core.letterbox import round_size, to_size
from exporter.core.manifest import METADATA_KEY, Manifest, Precision
from exporter.core.model_contract import ModelContract
from exporter.core.registry import FAMILIES, TASKS
from exporter.core.shape_limits import check_input_shape, check_model_shape
from exporter.errors import InputError
from exporter.graph.core import Graph, get_dims, get_dtype
from exporter.graph.fp32 import convert_to_fp32
from exporter.graph.grayscale_input import prepend_grayscale_conversion
from exporter.graph.outputs import declare_outputs, hash_decode
from exporter.graph.qdq import QUANTIZE
from exporter.graph.raw_heads import restore_decode
from exporter.graph.top_k import ROWS_TENSOR, remove_top_k
from exporter.graph.topology import sort_topologically
from exporter.graph.uint8_input import remove_uint8_input

DEFAULT_OPSET = 17
DEEPSTREAM_KEY = "yolo_export_deepstream"
"""Holds the manifest of a DeepStream model, whose six columns could pass for rows of one class."""
_DEFAULT_STRIDE = 32
_INVALID_INPUT_MESSAGE = "its input is not one floating-point [batch, 3, height, width] image tensor"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    model: onnx.ModelProto
    """From the float input up to the decoded rows."""
    full_model: onnx.ModelProto
    """As stored: with its NMS, top-k selection, uint8 input or raw heads."""
    manifest: Manifest | None
    names: tuple[str, ...]
    """Empty if the file has none."""
    stride: int
    input: onnx.ValueInfoProto
    batch: int | None
    size: Size | None
    """None, like `batch`, where the file takes any."""
    num_classes: int | None
    contract: ModelContract

    @property
    def family(self) -> Family:
        return FAMILIES[self.contract.family]

    @property
    def num_outputs(self) -> int:
        """Number of outputs used. Another tool's file may have more."""
        return len(self.contract.output_spec.names)

    def find_head(self, graph: Graph, size: Size) -> GraphHead | None:
        """Return the head of `graph`, that of this file, or None if it has no recognizable decode.

        The graph is probed only if the contract has no record of the decode, or the decode has changed since.
        """
        head, spec = self.contract.head, self.contract.output_spec
        if not spec.has_dense_rows:
            return None
        if head and spec.logit_tensors and hash_decode(graph, spec.logit_tensors) == spec.decode_sha256:
            return GraphHead(head, list(spec.logit_tensors))
        return self.family.probe_head(convert_to_fp32(graph), (self.batch or 1, *size), head)

    @property
    def has_fp16(self) -> bool:
        weights = self.model.graph.initializer
        return get_dtype(self.input) == np.float16 or any(tensor.data_type == tensor.FLOAT16 for tensor in weights)

    @property
    def precision(self) -> Precision:
        if any(node.op_type == QUANTIZE for node in self.model.graph.node):
            return "int8"
        return "fp16" if self.has_fp16 else "fp32"

    def resolve_input_size(self, imgsz: int | Size | None = None) -> Size:
        """Return the file's size if it is static, else `imgsz` or the size that it was exported at."""
        check_input_shape(imgsz)
        default_size = TASKS[self.contract.task].default_size
        size = round_size(imgsz or (self.manifest.imgsz if self.manifest else default_size), self.stride)
        if imgsz and self.size and self.size not in (size, to_size(imgsz)):
            raise InputError(
                f"{self.path} takes only {self.size[0]}x{self.size[1]} images. "
                "Leave --imgsz out, or export again with that size or with --dynamic"
            )
        size = self.size or size
        check_input_shape(size, self.batch, self.path)
        if self.manifest:
            check_model_shape(self.manifest.head, (self.batch or 1, *size), self.path)
        return size


def open_onnx(path: Path) -> OnnxFile:
    try:
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path}: not a whole ONNX file ({error})") from error
    return describe_onnx(model, path)


def describe_onnx(model: onnx.ModelProto, path: Path) -> OnnxFile:
    """Describe `model`, which was or will be stored at `path`."""
    inputs = get_graph_inputs(model)
    if not inputs or not model.graph.output or not model.opset_import:
        raise InputError(f"{path}: not a whole ONNX file")
    try:
        sort_topologically(model.graph)
    except CycleError:
        raise InputError(f"{path}: its graph has a cycle") from None
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        names, stride = _parse_class_names(metadata.get("names", "[]")), read_stride(metadata)
    except (ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"{path}: its names or stride metadata cannot be read ({error})") from error
    manifest = Manifest.from_json(metadata[METADATA_KEY], path) if METADATA_KEY in metadata else None
    if manifest:
        check_input_shape(manifest.imgsz, manifest.batch_size, path)
    full_model = model
    try:
        if manifest and manifest.has_custom_interface:
            model = _restore_interface(model, manifest)
        if manifest and (manifest.nms or (manifest.ends_in_top_k and _has_tensor(model, ROWS_TENSOR))):
            model = remove_selection(model, manifest).to_model()
        contract = _establish_contract(model, manifest, names, metadata)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    spec, model = contract.output_spec, contract.rows_model or model
    inputs = get_graph_inputs(model)
    if spec.has_boxes and prepend_grayscale_conversion(model.graph, inputs[0]):
        _log.warning("%s: %s", path, GRAYSCALE_NOTE)
    batch, channel_count, height, width = get_dims(inputs[0])
    if channel_count not in (3, None):
        raise InputError(f"{path}: {_INVALID_INPUT_MESSAGE}")
    check_input_shape((height or 1, width or 1), batch, path)
    column_count = (get_dims(model.graph.output[0]) or [None] * 3)[spec.column_axis]
    return OnnxFile(
        path,
        model,
        full_model,
        manifest,
        names,
        stride,
        inputs[0],
        batch,
        (height, width) if height and width else None,
        (column_count and spec.count_classes(column_count)) or len(names) or None,
        contract,
    )


def get_graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs that are not initializers."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def read_stride(metadata: dict[str, str]) -> int:
    return max(1, int(metadata.get("stride", _DEFAULT_STRIDE)))


def remove_selection(model: onnx.ModelProto, manifest: Manifest) -> Graph:
    """Return the graph of one of our files up to the outputs that its manifest describes."""
    graph, batch_size = Graph.from_model(model), None if manifest.dynamic else manifest.batch_size
    if manifest.ends_in_top_k:
        graph = remove_top_k(graph)
    declare_outputs(graph, manifest.head, batch_size, manifest.imgsz, dynamic_size=manifest.dynamic)
    return graph.prune_unused()


def _restore_interface(model: onnx.ModelProto, manifest: Manifest) -> onnx.ModelProto:
    """Return `model` with a float input and its decode."""
    graph = Graph.from_model(model)
    if manifest.preprocessing.dtype == "uint8":
        graph = remove_uint8_input(graph, manifest.preprocessing)
    return (restore_decode(graph, manifest) if manifest.raw_outputs else graph).to_model()


def _has_tensor(model: onnx.ModelProto, name: str) -> bool:
    return any(name in node.output for node in model.graph.node)


def _parse_class_names(literal: str) -> tuple[str, ...]:
    names = ast.literal_eval(literal)
    return tuple(map(str, [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names))


def _establish_contract(
    model: onnx.ModelProto, manifest: Manifest | None, names: tuple[str, ...], metadata: dict[str, str]
) -> ModelContract:
    if DEEPSTREAM_KEY in metadata:
        raise InputError(
            "it is for DeepStream's parser. Run the plain ONNX file, or give yolo-parity the nvinfer config"
        )
    image, *other_inputs = get_graph_inputs(model)
    if other_inputs or len(get_dims(image)) != 4 or get_dtype(image) not in (np.float32, np.float16):
        raise InputError(_INVALID_INPUT_MESSAGE)
    if manifest and _has_recorded_outputs(model, manifest, names):
        return ModelContract.from_manifest(manifest)
    for family in FAMILIES:
        if contract := family.infer_onnx_contract(model, names):
            return replace(contract, input_spec=manifest.preprocessing.to_float_input()) if manifest else contract
    raise InputError("its outputs match no supported model family")


def _has_recorded_outputs(model: onnx.ModelProto, manifest: Manifest, names: tuple[str, ...]) -> bool:
    """Return False if another tool changed the outputs or the class count and kept the manifest."""
    shapes = [(None, *shape) for shape in manifest.head.get_output_shapes(manifest.imgsz)]
    declared, axis = [get_dims(value) for value in model.graph.output], manifest.outputs.column_axis
    return (
        list(map(len, declared)) == list(map(len, shapes))
        and declared[0][axis] == shapes[0][axis]
        and len(names) in (0, manifest.head.num_classes)
    )
