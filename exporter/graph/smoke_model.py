"""A one-convolution ONNX model, to test that a runtime starts."""

import numpy as np

from exporter.graph.core import Graph, declare_tensor

_SHAPE = (1, 8, 8, 8)
SMOKE_FEEDS = {"input": np.ones(_SHAPE, np.float32)}


def make_smoke_model() -> bytes:
    graph = Graph(17, [declare_tensor("input", _SHAPE)], [declare_tensor("output", _SHAPE)], used_names={"input"})
    graph.add_node("Conv", "input", np.ones((8, 8, 3, 3), np.float32), pads=[1] * 4, name="output")
    return graph.serialize_model()
