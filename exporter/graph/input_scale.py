"""Detecting a graph that scales its own input."""

import numpy as np

from exporter.errors import InputError
from exporter.graph.core import Graph
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE

VALUE_PRESERVING_OPS = {"Cast", "Identity", "Gather", "Slice", "Split", "Concat", QUANTIZE, DEQUANTIZE}


def check_input_scale(graph: Graph, model: object) -> None:
    """Raise `InputError` if `graph` expects pixels from 0 to 255. `model` is for the message."""
    if _divides_input_by_255(graph):
        raise InputError(
            f"{model}: the graph divides its input by 255, so it expects pixels from 0 to 255, not 0 to 1. "
            "Export from the checkpoint with yolo-export"
        )


def _divides_input_by_255(graph: Graph) -> bool:
    image_tensors = {graph.inputs[0].name}
    for node in graph.nodes:
        if image_tensors.isdisjoint(node.input):
            continue
        if node.op_type in VALUE_PRESERVING_OPS or node.op_type == "Sub":
            image_tensors.update(node.output)
        elif node.op_type in ("Div", "Mul"):
            expected = 255 if node.op_type == "Div" else 1 / 255
            operands = [graph.constants[name] for name in node.input if name in graph.constants]
            if any(np.allclose(operand, expected, rtol=0.01, atol=0) for operand in operands):
                return True
    return False
