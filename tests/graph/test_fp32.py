import numpy as np
from onnx import TensorProto

from exporter.graph.core import Graph, declare_tensor
from exporter.graph.fp32 import simulate_fp16
from exporter.graph.session import Session


def test_simulated_fp16_rounds_and_overflows():
    graph = Graph(17, [declare_tensor("x", [2])], used_names={"x"})
    half = graph.add_node("Cast", "x", to=TensorProto.FLOAT16)
    back = graph.add_node("Div", graph.add_node("Mul", half, half), half)
    graph.outputs = [declare_tensor(graph.add_node("Cast", back, to=TensorProto.FLOAT), [2])]
    (output,) = Session(simulate_fp16(graph).serialize_model())({"x": np.array([1000, 1.0001], np.float32)})
    assert output.tolist() == [np.inf, 1]
