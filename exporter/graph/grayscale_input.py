"""Adapt an ONNX graph with a one-channel input to the RGB input that everything else uses."""

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from exporter.core.input_spec import LUMA_WEIGHTS
from exporter.graph.core import get_dims, get_dtype


def prepend_grayscale_conversion(graph: GraphProto, image: ValueInfoProto) -> bool:
    """If the input `image` has one channel, give it three and convert them in place. Return whether it had."""
    dims = get_dims(image)
    if (
        len(dims) != 4
        or dims[1] != 1
        or image.type.tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.FLOAT16)
    ):
        return False
    grayscale, weights = f"{image.name}.grayscale", f"{image.name}.luma_weights"
    for node in graph.node:
        node.input[:] = [grayscale if name == image.name else name for name in node.input]
    graph.initializer.append(
        numpy_helper.from_array(np.array(LUMA_WEIGHTS, get_dtype(image)).reshape(1, 3, 1, 1), weights)
    )
    graph.node.insert(0, helper.make_node("Conv", [image.name, weights], [grayscale], grayscale, kernel_shape=(1, 1)))
    image.type.tensor_type.shape.dim[1].dim_value = 3
    return True
