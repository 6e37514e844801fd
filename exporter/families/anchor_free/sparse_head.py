"""A head that computes boxes only for the cells whose best class score may exceed the confidence threshold.

The graph outputs the class logits and the features that the other branches read. Those then run apart, on the
neighborhoods of those cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from exporter.core.boxes import Floats, Size
from exporter.core.head import GraphHead
from exporter.families.anchor_free.head import AnchorFreeHead, get_anchor_free_head
from exporter.graph.core import Array, Graph, declare_tensor
from exporter.graph.sparse_branch import SparseBranch, extract_branch


@dataclass(frozen=True)
class ClassSparseHead:
    head: AnchorFreeHead
    sources: list[str]
    """For each tensor of logits: itself, or the features of its entry in `branches`."""
    branches: list[SparseBranch | None]

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(self.sources))

    def get_finest_features(self, graph: Graph) -> str | None:
        return self.branches[0].features if self.branches[0] else None

    def append_nodes(self, graph: Graph) -> Graph:
        return graph

    def make_feeds(self, conf_thres: float) -> dict[str, Array]:
        return {}

    def decode_outputs(self, outputs: Sequence[Array], size: Size, conf_thres: float, image_count: int) -> list[Floats]:
        values = dict(zip(self.tensors, outputs, strict=False))
        return [
            self.head.decode_maps([values[name][image] for name in self.sources], conf_thres, self.branches)
            for image in range(image_count)
        ]


def create_sparse_head(graph: Graph, graph_head: GraphHead) -> ClassSparseHead:
    head = get_anchor_free_head(graph_head.head)
    class_logits = graph_head.logits[len(head.strides) : 2 * len(head.strides)]
    class_graph = graph.copy_graph()
    class_graph.outputs = [declare_tensor(name, None) for name in class_logits]
    shared_tensors = set(class_graph.prune_unused().get_producers())
    branches = [
        None if name in class_logits else extract_branch(graph, name, shared_tensors) for name in graph_head.logits
    ]
    sources = [branch.features if branch else name for name, branch in zip(graph_head.logits, branches, strict=True)]
    return ClassSparseHead(head, sources, branches)
