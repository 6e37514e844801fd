import numpy as np

from exporter.graph.core import Graph, declare_tensor
from exporter.graph.qdq import insert_qdq
from exporter.graph.session import Session
from exporter.runtime.cpu.passes.hoist_quantization import hoist_quantization
from exporter.runtime.cpu.passes.unsigned_activations import make_unsigned

STEPS = {"joined": 1 / 32, "alone": 1 / 32, "coarser": 1 / 8, "blended": 1 / 32}


def test_quantization_is_hoisted_only_over_data_movement():
    graph = Graph(19, [declare_tensor("x", [1, 2, 8, 8])], used_names={"x"})
    value = graph.add_node("Relu", "x")
    pooled = graph.add_node("MaxPool", value, kernel_shape=(2, 2), strides=(2, 2))
    tensors = {
        "joined": graph.add_node("Concat", value, graph.add_resize(pooled, (2, 2), mode="nearest"), axis=1),
        "alone": value,
        "coarser": value,
        "blended": graph.add_resize(pooled, (2, 2), mode="linear"),
    }
    for name, step in STEPS.items():
        graph.add_node("Clip", tensors[name], *np.array([[-128 * step], [127 * step]], np.float32), name=name)
    graph.outputs = [declare_tensor(graph.add_node("Concat", *STEPS, axis=1), None)]
    graph = make_unsigned(insert_qdq(graph, {name: np.array(step, np.float32) for name, step in STEPS.items()}), -9)

    early = hoist_quantization(graph)
    feeds = {"x": np.random.default_rng(0).normal(0, 3, (1, 2, 8, 8)).astype(np.float32)}
    np.testing.assert_array_equal(*(Session(variant.serialize_model())(feeds)[0] for variant in (early, graph)))
    rounded = [early.get_producers()[node.input[0]].op_type for node in early.nodes if node.op_type == "Clip"]
    assert rounded == ["Relu", "Relu", "Resize"]
