"""The passes in the order that they run. Each decides whether it applies, and returns whether it changed the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from exporter.core.boxes import Floats, Size
from exporter.core.head import GraphHead
from exporter.graph.core import Array, Graph, declare_tensor
from exporter.graph.fp32 import convert_to_fp32
from exporter.graph.geometry import Geometry, is_batch_independent, trace_geometry
from exporter.graph.onnx_file import OnnxFile
from exporter.graph.split_halves import split_convolutions
from exporter.runtime.cpu.passes.hoist_quantization import hoist_quantization
from exporter.runtime.cpu.passes.mask_branch import MaskBranch, split_mask_branch
from exporter.runtime.cpu.passes.skip_padding import CanvasTrimmer, skip_padding
from exporter.runtime.cpu.passes.split_concat import split_concats
from exporter.runtime.cpu.passes.unsigned_activations import make_unsigned
from exporter.runtime.cpu.passes.winograd import apply_winograd

Target = Literal["onnxruntime", "openvino", "cuda"]
"""The first two run on the CPU. The last is ONNX Runtime's CUDA provider."""


class SparseHead(Protocol):
    """A family's replacement for its head, which skips rows below the confidence threshold."""

    @property
    def tensors(self) -> list[str]:
        """The tensors that the graph must output in place of the decoded rows."""

    def get_finest_features(self, graph: Graph) -> str | None:
        """Return the tensor of `graph` that the head's first level reads, if it is known."""

    def append_nodes(self, graph: Graph) -> Graph:
        """Finish `graph`, whose outputs are `tensors` and then any others, after every other pass."""

    def make_feeds(self, conf_thres: float) -> dict[str, Array]: ...

    def decode_outputs(self, outputs: Sequence[Array], size: Size, conf_thres: float, image_count: int) -> list[Floats]:
        """Return each image's first output, without the skipped rows."""


@dataclass
class PassState:
    file: OnnxFile
    size: Size
    target: Target
    graph: Graph
    graph_head: GraphHead | None
    batch_size: int | None
    """The batch size that `graph` needs, if it needs one."""
    removed_head: GraphHead | None = None
    """Set once `graph` outputs the tensors of `sparse_head`, followed by its other outputs."""
    geometry: dict[str, Geometry] = field(default_factory=dict)
    """Set once `graph` takes one image of `size`. It describes the untrimmed input."""
    mask_branch: MaskBranch | None = None
    trimmer: CanvasTrimmer | None = None
    sparse_head: SparseHead | None = None

    def replace_graph(self, graph: Graph) -> bool:
        """Return whether the nodes of `graph` differ from the current ones."""
        previous, self.graph = self.graph, graph
        return graph.nodes != previous.nodes


def _run_fp32_pass(state: PassState) -> bool:
    return state.target != "cuda" and state.replace_graph(convert_to_fp32(state.graph))


def _run_remove_decode_pass(state: PassState) -> bool:
    """Output the tensors that the sparse head decodes. The decode may hold the batch size as a constant."""
    head = state.graph_head
    state.sparse_head = state.file.family.create_sparse_head(state.graph, head, state.target) if head else None
    if not state.sparse_head:
        return False
    names = [*state.sparse_head.tensors, *(output.name for output in state.graph.outputs[1:])]
    state.graph.outputs, state.removed_head = [declare_tensor(name, None) for name in names], head
    return state.replace_graph(state.graph.prune_unused())


def _run_mask_branch_pass(state: PassState) -> bool:
    head = state.removed_head
    if state.target != "onnxruntime" or not head or state.file.num_outputs == 1:
        return False
    features = state.sparse_head.get_finest_features(state.graph) if state.sparse_head else None
    state.mask_branch = split_mask_branch(state.graph, features, head.head.strides[0]) if features else None
    if state.mask_branch:
        state.graph.outputs[-1] = declare_tensor(state.mask_branch.features, None)
    return state.replace_graph(state.graph.prune_unused())


def _run_split_halves_pass(state: PassState) -> bool:
    return state.target != "cuda" and bool(state.removed_head) and state.replace_graph(split_convolutions(state.graph))


def _run_split_concat_pass(state: PassState) -> bool:
    return state.target != "cuda" and bool(state.removed_head) and state.replace_graph(split_concats(state.graph))


def _run_unsigned_activations_pass(state: PassState) -> bool:
    if state.target != "openvino" or state.file.precision != "int8":
        return False
    return state.replace_graph(make_unsigned(state.graph, state.file.contract.input_spec.min_value))


def _run_hoist_quantization_pass(state: PassState) -> bool:
    if state.target != "openvino" or state.file.precision != "int8":
        return False
    return state.replace_graph(hoist_quantization(state.graph))


def _run_single_image_pass(state: PassState) -> bool:
    """Set the batch size to 1: a CPU is fastest with one image on each core."""
    if state.target == "cuda" or not state.removed_head:
        return False
    if state.file.batch not in (None, 1) and not is_batch_independent(state.graph):
        return False
    state.graph.inputs[0], state.batch_size = declare_tensor(state.file.input.name, [1, 3, *state.size]), 1
    state.geometry = trace_geometry(state.graph)
    return True


def _run_skip_padding_pass(state: PassState) -> bool:
    if not state.geometry:
        return False
    graph, state.trimmer = skip_padding(state.graph, state.geometry, state.size, planar=state.target == "openvino")
    return state.replace_graph(graph)


def _run_winograd_pass(state: PassState) -> bool:
    if state.target != "onnxruntime" or not state.geometry:
        return False
    return state.replace_graph(apply_winograd(state.graph, state.geometry, state.size))


def _run_sparse_head_pass(state: PassState) -> bool:
    return state.sparse_head is not None and state.replace_graph(state.sparse_head.append_nodes(state.graph))


PASSES: dict[str, Callable[[PassState], bool]] = {
    "convert_to_fp32": _run_fp32_pass,
    "remove_decode": _run_remove_decode_pass,
    "mask_branch": _run_mask_branch_pass,
    "split_halves": _run_split_halves_pass,
    "split_concat": _run_split_concat_pass,
    "unsigned_activations": _run_unsigned_activations_pass,
    "hoist_quantization": _run_hoist_quantization_pass,
    "single_image": _run_single_image_pass,
    "skip_padding": _run_skip_padding_pass,
    "winograd": _run_winograd_pass,
    "sparse_head": _run_sparse_head_pass,
}
