"""The input and the outputs of an exported graph, and the record of which tensors its decode reads."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from exporter.core.boxes import Shape, Size
from exporter.core.head import Head
from exporter.core.output_spec import OutputSpec
from exporter.core.shape_limits import check_host_memory, check_input_shape, check_model_shape
from exporter.graph.core import Graph, declare_tensor

INPUT, OUTPUT = "images", "output0"


def create_empty_graph(shape: Shape, dynamic: bool, opset: int) -> Graph:
    check_input_shape(shape[1:], shape[0])
    batch, height, width = ("batch", "height", "width") if dynamic else shape
    return Graph(opset, [declare_tensor(INPUT, [batch, 3, height, width])], used_names={INPUT})


def append_outputs(graph: Graph, tensors: list[str], head: Head, shape: Shape, dynamic: bool) -> Graph:
    """Turn the network's `tensors` into the outputs of `head`. Raises `InputError` if they exceed the size limits."""
    check_model_shape(head, shape)
    check_host_memory(head, shape)
    names = head.output_spec.names
    logits, raw_outputs = tensors[: head.logit_tensor_count], tensors[head.logit_tensor_count :]
    if logits:
        head.family.append_decode(graph, logits, head, None if dynamic else shape[1:], names[0])
    for tensor, name in zip(raw_outputs, names[bool(logits) :], strict=True):
        graph.add_node("Identity", tensor, name=name)
    declare_outputs(graph, head, None if dynamic else shape[0], shape[1:], dynamic_size=dynamic)
    return graph


def declare_outputs(graph: Graph, head: Head, batch_size: int | None, size: Size, *, dynamic_size: bool) -> None:
    """Make the outputs of `head` those of `graph`. `batch_size` is None if it is dynamic."""
    spec = head.output_spec
    shapes: list[list[int | str]] = [[batch_size or "batch", *shape] for shape in head.get_output_shapes(size)]
    if dynamic_size and spec.has_boxes:
        shapes[0][-1 if spec.axis_order == "columns_first" else -2] = "anchors"
        for shape in shapes[1:]:
            shape[-2:] = "mask_height", "mask_width"
    graph.outputs = [declare_tensor(name, shape) for name, shape in zip(spec.names, shapes, strict=True)]


def describe_outputs(graph: Graph, head: Head, tensors: Sequence[str]) -> OutputSpec:
    """Return the manifest's record of `graph`. `tensors` are the network's outputs before any cast."""
    logits = tuple(tensors[: head.logit_tensor_count])
    return replace(head.output_spec, logit_tensors=logits, decode_sha256=hash_decode(graph, logits) if logits else None)


def hash_decode(graph: Graph, logits: Sequence[str]) -> str:
    """Hash the nodes and constants that compute the first output of `graph` from `logits`."""
    decode = graph.copy_graph()
    decode.inputs, decode.outputs = [declare_tensor(name, None) for name in logits], graph.outputs[:1]
    decode, digest = decode.prune_unused(), hashlib.sha256()
    for node in decode.nodes:
        digest.update(node.SerializeToString(deterministic=True))
        for name in node.input:
            if name in decode.constants:
                digest.update(repr(decode.constants[name].shape).encode() + decode.constants[name].tobytes())
    return digest.hexdigest()
