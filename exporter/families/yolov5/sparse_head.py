"""A head that computes boxes and classes only where objectness passes the threshold.

Confidence never exceeds objectness. So only the objectness channels of the head's 1x1 convolutions are computed
everywhere, and the other channels only in cells where some anchor passes. NonZero finds any number of such cells, so
nothing is lost at any threshold or in any crowd.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from exporter.core.activations import compute_min_logit
from exporter.core.boxes import Floats, Size
from exporter.core.head import GraphHead
from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head, get_yolov5_head
from exporter.graph.core import Array, Graph, declare_tensor, to_int64
from exporter.graph.decode_isolation import is_finite_pointwise
from exporter.runtime.cpu.passes.pipeline import Target

MIN_LOGIT_INPUT = "min_objectness_logit"
"""The input that takes the lowest objectness logit of interest."""


def create_sparse_head(graph: Graph, graph_head: GraphHead, target: Target) -> "ObjectnessSparseHead | None":
    producers = graph.get_producers()
    if not all(name in producers and is_finite_pointwise(producers[name], graph) for name in graph_head.logits):
        return None
    return ObjectnessSparseHead(get_yolov5_head(graph_head.head), graph_head.logits, copy_features=target == "openvino")


@dataclass(frozen=True)
class ObjectnessSparseHead:
    head: Yolov5Head
    tensors: list[str]
    copy_features: bool
    """For OpenVINO, which transposes a map at no cost if nothing else reads it, and otherwise ten times as slowly."""

    def get_finest_features(self, graph: Graph) -> str:
        return str(graph.get_producers()[self.tensors[0]].input[0])

    def append_nodes(self, graph: Graph) -> Graph:
        """Replace each level's logits by two outputs: the flat indices of the cells that pass, and their logits."""
        head, producers = self.head, graph.get_producers()
        result = graph.copy_graph()
        result.inputs.append(declare_tensor(MIN_LOGIT_INPUT, [1]))
        result.outputs = []
        objectness = slice(OBJECTNESS, None, head.row_length)
        for logits in self.tensors:
            features, *parameters = producers[logits].input
            weights = graph.constants[parameters[0]][:, :, 0, 0].T.astype(np.float32)
            bias = graph.constants[parameters[1]] if parameters[1:] else np.zeros(weights.shape[1])
            bias = bias.astype(np.float32)
            if self.copy_features:
                features = result.add_node("LeakyRelu", features, alpha=1.0)  # an identity that is not optimized away
            pixels = result.add_node(
                "Transpose", result.add_node("Cast", features, to=TensorProto.FLOAT), perm=(0, 2, 3, 1)
            )
            pixels = result.add_node("Reshape", pixels, to_int64(-1, len(weights)))
            scores = result.add_node("Gemm", pixels, weights[:, objectness], bias[objectness])
            passes = result.add_node(
                "Not", result.add_node("Less", scores, MIN_LOGIT_INPUT)
            )  # NaN passes, to be reported
            passes = result.add_node("Cast", passes, to=TensorProto.FLOAT)
            passing_counts = result.add_node("MatMul", passes, np.ones((head.num_anchors, 1), np.float32))
            passing_counts = result.add_node("Reshape", passing_counts, to_int64(-1))
            cells = result.add_node("Reshape", result.add_node("NonZero", passing_counts), to_int64(-1))
            values = result.add_node(
                "Add", result.add_node("MatMul", result.add_node("Gather", pixels, cells), weights), bias
            )
            result.outputs += [declare_tensor(cells, [None], np.int64), declare_tensor(values, [None, len(bias)])]
        result.outputs += [
            declare_tensor(result.add_node("Cast", output.name, to=TensorProto.FLOAT), None)
            for output in graph.outputs[len(self.tensors) :]
        ]
        return result.prune_unused()

    def make_feeds(self, conf_thres: float) -> dict[str, Array]:
        return {MIN_LOGIT_INPUT: np.array([compute_min_logit(conf_thres)], np.float32)}

    def decode_outputs(self, outputs: Sequence[Array], size: Size, conf_thres: float, image_count: int) -> list[Floats]:
        """Return each image's decoded rows, in the order of the dense head."""
        head, outputs = self.head, outputs[: 2 * len(self.head.strides)]
        level = np.repeat(np.arange(len(head.strides)), [len(cells) for cells in outputs[::2]])
        logits = np.concatenate(outputs[1::2]).reshape(len(level), head.num_anchors, head.row_length)
        cell, anchor = np.nonzero(~(logits[:, :, OBJECTNESS] < compute_min_logit(conf_thres)))
        order = np.lexsort((anchor, level[cell]))  # stable, so cells stay in order
        cell, anchor = cell[order], anchor[order]
        ny, nx = np.array(head.get_grid_sizes(size))[level[cell]].T
        image, position = np.divmod(np.concatenate(outputs[::2])[cell], ny * nx)
        rows = head.decode(logits[cell, anchor], np.array([level[cell], anchor, *np.divmod(position, nx)]))
        return [rows[image == index] for index in range(image_count)]
