import numpy as np
import pytest

from exporter.graph.core import Graph, declare_tensor
from exporter.graph.qdq import insert_qdq
from exporter.graph.session import Session
from exporter.runtime.cpu.passes.unsigned_activations import make_unsigned

STEP = np.float32(1 / 32)


def quantised(activation):
    graph = Graph(19, [declare_tensor("x", [1, 4, 8, 8])], used_names={"x"})
    value = (
        graph.add_node("Mul", "x", graph.add_node("Sigmoid", "x"))
        if activation == "SiLU"
        else graph.add_node(activation, "x")
    )
    value = graph.add_node(
        "Clip", graph.add_node("Add", value, value), -128 * STEP[None], 127 * STEP[None], name="trip"
    )
    weights = np.random.default_rng(0).integers(-127, 128, (2, 4, 1, 1)).astype(np.float32) / 64
    graph.outputs = [declare_tensor(graph.add_node("Conv", value, weights, name="conv"), None)]
    return insert_qdq(graph, {"trip": np.array(STEP), "conv": np.full(2, 1 / 64, np.float32)})


@pytest.mark.parametrize(("activation", "zero"), [("SiLU", 18), ("Relu", 0), ("LeakyRelu", None)])
def test_values_are_preserved_and_int8_weights_get_no_signed_activation(activation, zero):
    graph = quantised(activation)
    rewritten = make_unsigned(graph, -np.inf)
    feeds = {"x": np.linspace(-9, 9, 256, dtype=np.float32).reshape(1, 4, 8, 8)}
    np.testing.assert_allclose(
        *(Session(variant.serialize_model())(feeds)[0] for variant in (rewritten, graph)), atol=1e-5
    )
    (point,) = (rewritten.constants[node.input[2]] for node in rewritten.nodes if node.op_type == "QuantizeLinear")
    assert (point.dtype, point) == ((np.int8, 0) if zero is None else (np.uint8, zero))
    assert (rewritten.nodes[-1].input[1] in rewritten.constants) == (zero is None)
