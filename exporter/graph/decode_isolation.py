"""Finding a head's logits in a graph from any exporter, and running the decode apart from the network."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from exporter.core.boxes import Floats, Shape, Size
from exporter.errors import ExporterError
from exporter.graph.core import Graph, declare_tensor, get_attributes, get_dims, is_pointwise, to_int64
from exporter.graph.geometry import trace_geometry
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE
from exporter.graph.session import Session

_VALUE_PRESERVING_OPS = ("Cast", "Reshape", "Transpose", QUANTIZE, DEQUANTIZE)


def find_last_convolutions(graph: Graph) -> list[NodeProto]:
    """Return the convolutions nearest to the first output, in the order that it concatenates them.

    A convolution that reads a Softmax takes the mean of a distribution, and is part of the decode.
    """
    producers, convolutions, visited = graph.get_producers(), [], set()
    pending = [graph.outputs[0].name]
    while pending:
        name = pending.pop()
        if name in producers and name not in visited:
            visited.add(name)
            node = producers[name]
            if node.op_type == "Conv" and not _reads_softmax(node, producers):
                convolutions.append(node)
            elif node.op_type != "Shape":
                pending.extend(reversed(node.input))
    return convolutions


def _reads_softmax(node: NodeProto, producers: dict[str, NodeProto]) -> bool:
    source = producers.get(node.input[0])
    while source is not None and source.op_type in _VALUE_PRESERVING_OPS:
        source = producers.get(source.input[0])
    return source is not None and source.op_type == "Softmax"


def is_finite_pointwise(conv: NodeProto, graph: Graph) -> bool:
    """Return whether `conv` is 1x1 with finite weights. A sparse head could hide a NaN among them."""
    return is_pointwise(conv, graph) and all(np.isfinite(graph.constants[name]).all() for name in conv.input[1:])


def skip_fp32_cast(graph: Graph, logits: str) -> str:
    """Return the tensor after a cast of `logits` to FP32, if any, to exclude the network's FP16 rounding."""
    consumers = [node for node in graph.nodes if logits in node.input]
    is_fp32_cast = (
        len(consumers) == 1
        and consumers[0].op_type == "Cast"
        and get_attributes(consumers[0])["to"] == TensorProto.FLOAT
    )
    return consumers[0].output[0] if is_fp32_cast else logits


def isolate_decode(graph: Graph, logits: Sequence[str], batch_size: int, size: Size) -> Graph:
    """Return the nodes from `logits` to the first output. The shape of any earlier feature map becomes a constant."""
    geometry, decode, decoded_tensors = trace_geometry(graph), graph.copy_graph([]), set(logits)
    for node in graph.nodes:
        if not decoded_tensors.isdisjoint(node.input):
            decoded_tensors.update(node.output)
        elif node.op_type == "Shape" and not node.attribute and node.input[0] in geometry:
            source = geometry[node.input[0]]
            if source.stride:
                grid = (int(side / source.stride) for side in size)
                decode.constants[node.output[0]] = to_int64(batch_size, source.channels or 0, *grid)
                continue
        decode.nodes.append(node)
    decode.inputs = [declare_tensor(name, None) for name in logits]
    decode.outputs = [declare_tensor(graph.outputs[0].name, None)]
    return decode.prune_unused()


def run_decode(graph: Graph, logits: Sequence[str], maps: Sequence[Floats], shape: Shape) -> Floats | None:
    """Return the first output for a batch in which every image has `maps` as its `logits`, or None if that fails."""
    declared_batch = get_dims(graph.inputs[0])[0] or 2
    # A large batch is costly, and needed only if it is a constant.
    for batch_size in sorted({min(2, declared_batch), declared_batch}):
        pairs = zip(logits, maps, strict=True)
        feeds = {name: np.broadcast_to(values, (batch_size, *values.shape)) for name, values in pairs}
        try:
            (output,) = Session(isolate_decode(graph, logits, batch_size, shape[1:]).serialize_model(), threads=1)(
                feeds
            )
        except ExporterError:  # these nodes need more than the logits, or logits of other shapes
            continue
        if len(output) == batch_size:
            return output
    return None


def make_probe_logits(channels: int, ny: int, nx: int, seed: int) -> Floats:
    """Return values from -4 to 4, none of them an integer. The first cell is 0, so it decodes to its anchors."""
    period = 4099
    values = (np.arange(seed, seed + period) ** 2 * 2531 % period % 128 + 0.5) / 16 - 4
    logits = np.resize(values.astype(np.float32), (channels, ny, nx))
    logits[:, :1, :1] = 0
    return logits
