"""Conversion of a graph to FP16, for strongly typed engines.

A node runs in FP16 when its weights, inputs and outputs all fit with room to spare, and in FP32 otherwise. Casts go
where the two meet. Ranges are measured in FP32, because a CPU runtime hides overflow between FP16 layers.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import TensorProto

from exporter.core.boxes import Floats
from exporter.graph.core import Graph, declare_tensor, get_attributes, replace_inputs
from exporter.graph.session import Session

OVERFLOW_SAFETY_FACTOR = 4
"""Other images may drive a layer this many times harder than the measured ones before it overflows."""
_MAX_FP16_MAGNITUDE = float(np.finfo(np.float16).max) / OVERFLOW_SAFETY_FACTOR
_MAX_SOFTMAX_LOGIT = 64
"""Above it, rounding a logit to FP16 can change its attention weight by more than 3%."""
_NON_FLOAT_OPS = {
    *("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "IsNaN", "IsInf"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}


def _iterate_float_tensors(graph: Graph) -> Iterator[str]:
    """Yield the input and the floating-point outputs of nodes. A fork's graph also has integers and booleans."""
    floating = {graph.inputs[0].name, *(name for name, array in graph.constants.items() if array.dtype == np.float32)}
    yield graph.inputs[0].name
    for node in graph.nodes:
        if node.op_type == "Cast":
            is_float = get_attributes(node)["to"] == TensorProto.FLOAT
        elif node.op_type == "ConstantOfShape":
            is_float = all(value.t.data_type == TensorProto.FLOAT for value in node.attribute)
        else:
            is_float = node.op_type not in _NON_FLOAT_OPS and node.input[node.op_type == "Where"] in floating
        outputs = node.output if node.op_type == "Split" else node.output[:1]
        floating.update(outputs if is_float else ())
        yield from outputs if is_float else ()


def measure_peaks(graph: Graph, samples: Iterable[Floats]) -> dict[str, float]:
    """Return the largest magnitude of each floating-point tensor over `samples`."""
    images = graph.inputs[0].name
    tensors = list(_iterate_float_tensors(graph))
    probe = graph.copy_graph()
    probe.inputs = [declare_tensor(images, [None] * 4)]
    probe.outputs = [
        declare_tensor(probe.add_node("ReduceMax", probe.add_node("Abs", name), keepdims=0), []) for name in tensors
    ]
    session = Session(probe.serialize_model())
    peaks = np.max([session({images: sample}) for sample in samples], axis=0)
    weights = {name: array for name, array in graph.constants.items() if array.dtype == np.float32}
    return dict(zip(tensors, peaks.tolist(), strict=True)) | {
        name: float(np.abs(array).max(initial=0)) for name, array in weights.items()
    }


def convert_to_fp16(
    graph: Graph, outputs: list[str], peaks: dict[str, float], start: int = 0
) -> tuple[Graph, list[str], list[str]]:
    """Convert the nodes from index `start` on to FP16.

    Returns the graph, the FP32 tensors that replace `outputs`, and the nodes that do not fit in FP16.
    """
    result = graph.copy_graph([])
    is_fp16 = dict.fromkeys(_iterate_float_tensors(graph), False)
    from_image = {graph.inputs[0].name}
    casts: dict[str, str] = {}
    overflow_nodes = []
    softmax_inputs = {node.input[0] for node in graph.nodes if node.op_type == "Softmax"}

    def cast_tensor(tensor: str, use_fp16: bool) -> str:
        if is_fp16.get(tensor, use_fp16) == use_fp16:
            return tensor
        if tensor not in casts:
            to, suffix = (TensorProto.FLOAT16, "fp16") if use_fp16 else (TensorProto.FLOAT, "fp32")
            casts[tensor] = result.add_node("Cast", tensor, to=to, name=f"{tensor}.{suffix}")
        return casts[tensor]

    for index, node in enumerate(graph.nodes):
        if node.op_type == "Shape":
            result.nodes.append(node)
            continue
        fits = all(
            peaks.get(tensor, 0) <= (_MAX_SOFTMAX_LOGIT if tensor in softmax_inputs else _MAX_FP16_MAGNITUDE)
            for tensor in (*node.input, *node.output)
        )
        if on_image := not from_image.isdisjoint(node.input):  # the rest is arithmetic on sizes, which must stay exact
            from_image.update(node.output)
        use_fp16 = fits and index >= start and on_image and node.output[0] in is_fp16 and node.op_type != "Cast"
        data = node.input[:1] if node.op_type == "Resize" else node.input  # its scales are FP32 by definition
        for tensor in data:
            if use_fp16 and tensor in peaks and tensor in graph.constants:
                result.constants[tensor] = graph.constants[tensor].astype(np.float16)
        inputs = [cast_tensor(tensor, use_fp16 and tensor in data) for tensor in node.input]
        result.nodes.append(replace_inputs(node, inputs))
        is_fp16 |= {name: use_fp16 for name in node.output if name in is_fp16}
        if not fits:
            overflow_nodes.append(node.name)
    return result, [cast_tensor(tensor, use_fp16=False) for tensor in outputs], overflow_nodes
