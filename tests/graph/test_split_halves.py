import numpy as np
import pytest
from onnx import helper

from exporter.graph.core import Graph, declare_tensor, to_int64
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE
from exporter.graph.session import Session
from exporter.graph.split_halves import split_convolutions

RANDOM = np.random.default_rng(0)
WEIGHTS, BIAS, IMAGES = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((4, 4, 3, 3), 4, (1, 4, 5, 5)))
SCALES = np.array([0.02, 0.05, 0.1, 0.2], np.float32)


def add_quantized_weights(graph, scale, **attributes):
    """Add float weights behind a Q/DQ pair, as ModelOpt writes them."""
    parameters = scale, np.zeros(scale.shape, np.int8)
    return graph.add_node(
        DEQUANTIZE, graph.add_node(QUANTIZE, WEIGHTS, *parameters, **attributes), *parameters, **attributes
    )


@pytest.mark.parametrize(
    ("add_parameters", "convolution_count"),
    [
        pytest.param(lambda graph: [WEIGHTS, BIAS], 2, id="constants"),
        pytest.param(lambda graph: [add_quantized_weights(graph, np.array(0.1, np.float32))], 2, id="one scale"),
        pytest.param(lambda graph: [add_quantized_weights(graph, SCALES, axis=0), BIAS], 2, id="output scales"),
        pytest.param(lambda graph: [add_quantized_weights(graph, SCALES, axis=1), BIAS], 1, id="input scales"),
        pytest.param(lambda graph: [graph.add_node("Neg", WEIGHTS), BIAS], 1, id="computed weights"),
        pytest.param(lambda graph: [WEIGHTS, graph.add_node("Neg", BIAS)], 1, id="computed bias"),
    ],
)
def test_outputs_are_unchanged_for_each_form_of_parameters(add_parameters, convolution_count):
    graph = Graph(17, [declare_tensor("images", list(IMAGES.shape))])
    tensor = graph.add_node("Relu", graph.add_node("Conv", "images", *add_parameters(graph)))
    graph.nodes.append(helper.make_node("Split", [tensor, "sizes"], ["first", "second"], axis=1))
    graph.constants["sizes"] = to_int64(1, 3)
    graph.outputs = [declare_tensor(name, None) for name in ("first", "second")]
    result = split_convolutions(graph)
    assert sum(node.op_type == "Conv" for node in result.nodes) == convolution_count
    for actual, expected in zip(
        *(Session(g.serialize_model())({"images": IMAGES}) for g in (result, graph)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
