"""A classifier's linear layer as a 1x1 convolution, for TensorRT-RTX on Turing, which has no FP32 GEMM.

x @ W.T + b, for x of [batch, features], equals the convolution of x as [batch, features, 1, 1] with W and b.
"""

import numpy as np
import onnx

from exporter.graph.core import Graph, get_attributes, to_int64


def replace_classifier_gemm(model: bytes) -> bytes:
    """Return the classifier `model` with its last MatMul or Gemm replaced, if that is a linear layer in FP32."""
    source = Graph.from_model(onnx.load_from_string(model))
    indices = [index for index, node in enumerate(source.nodes) if node.op_type in ("MatMul", "Gemm")]
    if not indices:
        return model
    node = source.nodes[indices[-1]]
    weight, attributes = source.constants.get(node.input[1]), get_attributes(node)
    scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
    if weight is None or weight.dtype != np.float32 or scaled or attributes.get("transA"):
        return model
    kernel = np.ascontiguousarray(weight if attributes.get("transB") else weight.T)[..., None, None]
    graph = source.copy_graph(source.nodes[: indices[-1]])
    features = graph.add_node("Reshape", node.input[0], to_int64(0, kernel.shape[1], 1, 1))
    graph.add_node("Flatten", graph.add_node("Conv", features, kernel, *node.input[2:]))
    graph.rename_last_output(node.output[0])
    graph.nodes += source.nodes[indices[-1] + 1 :]
    return graph.serialize_model()
