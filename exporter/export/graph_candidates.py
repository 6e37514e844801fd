"""The candidate graphs of an export, the fastest first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from exporter.core.boxes import Floats, Shape
from exporter.core.manifest import Precision, Quantization
from exporter.data.images import read_image
from exporter.export.verify import make_verification_images
from exporter.fork.checkpoint import ForkCheckpoint
from exporter.graph.core import Graph
from exporter.graph.fp16 import convert_to_fp16, measure_peaks
from exporter.graph.lower import lower_network
from exporter.graph.outputs import INPUT, append_outputs, create_empty_graph
from exporter.model.checkpoint import Checkpoint

_FP32_PREFIX_FRACTIONS = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
"""Fractions of the blocks before the head to keep in FP32. Early rounding is amplified the most."""


@dataclass(frozen=True)
class GraphCandidate:
    graph: Graph
    network_outputs: list[str]
    """The tensors that the network's last layers compute, before any cast and the decode."""
    fp32_layers: tuple[str, ...] = ()
    fp32_lead: int = 0
    quantization: Quantization | None = None
    simulation: Checkpoint | None = None
    """The quantized network in PyTorch."""
    notes: tuple[str, ...] = ()


def get_overflow_layers(graph: Graph, nodes: list[str]) -> tuple[str, ...]:
    """Return the layers that `nodes` belong to."""
    return tuple(dict.fromkeys(graph.origins[name].layer for name in nodes))


def lower_checkpoint(checkpoint: Checkpoint, shape: Shape, dynamic: bool, opset: int) -> tuple[Graph, list[str]]:
    """Return the network as an FP32 graph, and the names of its output tensors."""
    graph = create_empty_graph(shape, dynamic, opset)
    if isinstance(checkpoint, ForkCheckpoint):
        return graph, checkpoint.lower_network(graph, shape, dynamic)
    return graph, lower_network(checkpoint.network, graph, INPUT)


def generate_graph_candidates(
    checkpoint: Checkpoint, shape: Shape, dynamic: bool, precision: Precision, opset: int, images: Sequence[Path]
) -> Iterator[GraphCandidate]:
    """Yield the network with its decode. Each further FP16 graph keeps more leading blocks in FP32."""
    head = checkpoint.head

    def append_decode(graph: Graph, logits: list[str]) -> Graph:
        return append_outputs(graph, logits, head, shape, dynamic)

    network, logits = lower_checkpoint(checkpoint, shape, dynamic, opset)
    if precision == "fp32":
        yield GraphCandidate(append_decode(network, logits), logits)
        return
    peaks = measure_peaks(network, _generate_range_inputs(checkpoint, shape, dynamic, images))
    blocks = [network.origins[node.name].block_index for node in network.nodes]
    for fp32_block_count in sorted({round(fraction * max(blocks)) for fraction in _FP32_PREFIX_FRACTIONS}):
        start = next(index for index, block in enumerate(blocks) if block >= fp32_block_count)
        graph, outputs, overflow_nodes = convert_to_fp16(network, logits, peaks, start)
        yield GraphCandidate(
            append_decode(graph, outputs), logits, get_overflow_layers(graph, overflow_nodes), fp32_block_count
        )


def _generate_range_inputs(
    checkpoint: Checkpoint, shape: Shape, dynamic: bool, files: Sequence[Path]
) -> Iterator[Floats]:
    """Yield inputs to measure activation ranges on. A fork's graph may have a constant batch size."""
    size, copies = shape[1:], shape[0] if isinstance(checkpoint, ForkCheckpoint) and not dynamic else 1
    for image in chain(make_verification_images(size, "fp16"), map(read_image, files)):
        yield checkpoint.preprocessing.make_tensor([image] * copies, size)
