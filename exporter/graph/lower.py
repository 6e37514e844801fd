"""From a PyTorch network to ONNX nodes.

torch.fx lists the network's operations without running it, and each becomes a few standard operators that mean the
same in every opset from 11 up. Tensors are named after the checkpoint's layers.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from calib.fake_quantization import INT8_MAX, FakeQuantize
from exporter.errors import InputError
from exporter.graph.core import NEAREST, Array, Graph, NodeOrigin, Operand, to_float32, to_int64
from exporter.graph.lower_operators import lower_attention, lower_resize_like
from exporter.model import operators
from exporter.model.blocks import Expand
from exporter.model.network import Network

_SLICE_END = np.iinfo(np.int32).max
_OPERATORS = (operators.apply_attention, operators.resize_like)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, Expand) or super().is_leaf_module(module, name)


def trace_network(network: Network) -> fx.GraphModule:
    """Trace a copy of `network` whose BatchNorm layers are fused."""
    fused = network.fuse_batch_norm()
    return fx.GraphModule(fused, _Tracer(autowrap_modules=(), autowrap_functions=_OPERATORS).trace(fused))  # type: ignore[arg-type, unused-ignore]


def lower_network(network: Network, graph: Graph, images: str) -> list[str]:
    """Append the network to the graph, reading `images`, and return the names of its logits and any prototypes."""
    return lower_traced(trace_network(network), graph, images)


def lower_traced(network: fx.GraphModule, graph: Graph, images: str) -> list[str]:
    values: dict[fx.Node, Any] = {}
    *steps, output = network.graph.nodes
    block_index = 0
    for step in steps:
        node_count = len(graph.nodes)
        args: Any = fx.node.map_arg(step.args, values.__getitem__)
        if step.op == "placeholder":
            values[step] = images
        elif step.op == "get_attr":
            values[step] = _to_array(network.get_parameter(step.target))
        elif step.op == "call_module":
            values[step] = _lower_layer(graph, network.get_submodule(step.target), step.target, *args)
        else:
            block = list(step.meta["nn_module_stack"].values())[-1][0]
            values[step] = _lower_function(graph, step.target, block, *args)
        if new_nodes := graph.nodes[node_count:]:
            path = step.target if step.op == "call_module" else block
            if path.startswith("model."):  # `Network` holds block N as model.N; a quantizer belongs to the last block
                block_index = int(path.split(".")[1])
            is_layer = step.op == "call_module" or step.target in _OPERATORS
            origin = NodeOrigin(block_index, path if is_layer else new_nodes[-1].name)
            graph.origins |= {node.name: origin for node in new_nodes}
    return [values[level] for level in output.args[0]]


def _lower_function(graph: Graph, function: object, block: str, x: Any, *rest: Any) -> Operand | Sequence[str]:
    match function, rest:
        case torch.cat, (axis,):
            return graph.add_node("Concat", *x, axis=axis, name=f"{block}.cat")
        case operator.add, (other,):
            return graph.add_node("Add", x, other, name=f"{block}.add")
        case operator.mul, (other,):
            return graph.add_node("Mul", x, other, name=f"{block}.mul")
        case operator.sub, (np.ndarray() as other,):
            return np.asarray(x - other)
        case "reshape", shape if isinstance(x, np.ndarray):
            return x.reshape(shape)
        case torch.maximum, (other,):
            return graph.add_node("Max", x, other, name=f"{block}.max")
        case "sigmoid", ():
            return graph.add_node("Sigmoid", x, name=f"{block}.sigmoid")
        case nn.functional.adaptive_avg_pool2d, (1,):
            return graph.add_node("GlobalAveragePool", x, name=f"{block}.mean")
        case "split", (sizes, axis):
            return graph.add_split(x, sizes, axis, name=f"{block}.split")
        case operators.apply_attention, settings:
            return lower_attention(graph, block, x, *settings)
        case operators.resize_like, (reference,):
            return lower_resize_like(graph, block, x, reference)
        case nn.functional.avg_pool2d, (kernel, stride):
            return graph.add_node(
                "AveragePool", x, kernel_shape=[kernel] * 2, strides=[stride] * 2, name=f"{block}.pool"
            )
        case operator.getitem, (int(index),):
            return str(x[index])
        case operator.getitem, ((_, _, rows, columns),):
            starts, ends = to_int64(rows.start, columns.start), to_int64(_SLICE_END, _SLICE_END)
            return graph.add_node(
                "Slice", x, starts, ends, to_int64(2, 3), to_int64(rows.step, columns.step), name=f"{block}.phase"
            )
        case "flatten", (axis,):
            return graph.add_node("Reshape", x, to_int64(*[0] * axis, -1), name=f"{block}.flatten")
        case "permute", axes:
            return graph.add_node("Transpose", x, perm=axes, name=f"{block}.permute")
        case "reshape_as", (other,):
            return graph.add_node(
                "Reshape", x, graph.add_node("Shape", other, name=f"{block}.shape"), name=f"{block}.reshape"
            )
    raise InputError(f"{block} uses {function}, which has no ONNX form here")


def _lower_layer(graph: Graph, layer: nn.Module, name: str, x: str, *rest: str) -> str | tuple[str, None]:
    match layer:
        case nn.Conv2d() | nn.ConvTranspose2d():
            weights = [_to_array(tensor) for tensor in (layer.weight, layer.bias) if tensor is not None]
            options = _get_window_attributes(layer) | {"group": layer.groups}
            if layer.transposed:
                return graph.add_node(
                    "ConvTranspose", x, *weights, name=name, output_padding=layer.output_padding, **options
                )
            return graph.add_node("Conv", x, *weights, name=name, **options)
        case nn.BatchNorm2d():
            statistics = map(_to_array, (layer.weight, layer.bias, layer.running_mean, layer.running_var))
            return graph.add_node("BatchNormalization", x, *statistics, epsilon=layer.eps, name=name)
        case nn.MaxPool2d():
            return graph.add_node(
                "MaxPool", x, name=name, ceil_mode=int(layer.ceil_mode), **_get_window_attributes(layer)
            )
        case nn.ZeroPad2d():
            left, right, top, bottom = layer.padding
            return graph.add_node("Pad", x, to_int64(0, 0, top, left, 0, 0, bottom, right), name=name)
        case nn.Upsample(mode="nearest"):
            return graph.add_resize(x, _to_pair(layer.scale_factor), name, **NEAREST)
        case nn.Upsample(mode="bilinear"):
            origin = "align_corners" if layer.align_corners else "half_pixel"
            return graph.add_resize(
                x, _to_pair(layer.scale_factor), name, mode="linear", coordinate_transformation_mode=origin
            )
        case nn.Linear():
            return _lower_linear(graph, x, layer.weight, layer.bias, name)
        case nn.MultiheadAttention():
            return _lower_attention(graph, layer, name, x, *rest), None
        case nn.AdaptiveAvgPool2d():
            return graph.add_node("GlobalAveragePool", x, name=name)
        case FakeQuantize():  # only its range: `insert_qdq` makes the rest, once the tensor's type is settled
            ends = (np.array(end * float(layer.scale), np.float32) for end in (-INT8_MAX - 1, INT8_MAX))
            return graph.add_node("Clip", x, *ends, name=name)
        case nn.Identity() | nn.Dropout():
            return x
        case Expand():
            return graph.add_node("DepthToSpace", x, blocksize=layer.gain, mode="DCR", name=name)
    return _lower_activation(graph, layer, name, x)


def _lower_activation(graph: Graph, layer: nn.Module, name: str, x: str) -> str:
    match layer:
        case nn.Sigmoid() | nn.Tanh():
            return graph.add_node(type(layer).__name__, x, name=name)
        case nn.Hardsigmoid():
            return graph.add_node("HardSigmoid", x, alpha=1 / 6, beta=0.5, name=name)
        case nn.ELU():
            return graph.add_node("Elu", x, alpha=float(layer.alpha), name=name)
        case nn.SELU():
            return graph.add_node("Selu", x, name=name)
        case nn.PReLU():
            return graph.add_node("PRelu", x, _to_array(layer.weight).reshape(-1, 1, 1), name=name)
        case nn.GELU(approximate="none"):
            error = graph.add_node(
                "Erf", graph.add_node("Mul", x, to_float32(0.5**0.5), name=f"{name}.scale"), name=f"{name}.erf"
            )
            return graph.add_node(
                "Mul", x, graph.add_node("HardSigmoid", error, alpha=0.5, name=f"{name}.gate"), name=name
            )
        case nn.ReLU():
            return graph.add_node("Relu", x, name=name)
        case nn.ReLU6():
            return graph.add_node("Clip", x, np.array(0, np.float32), np.array(6, np.float32), name=name)
        case nn.LeakyReLU():
            return graph.add_node("LeakyRelu", x, alpha=float(layer.negative_slope), name=name)
        case nn.SiLU():
            return graph.add_node("Mul", x, graph.add_node("Sigmoid", x, name=f"{name}.gate"), name=name)
        case nn.Hardswish():
            multiplier = graph.add_node("HardSigmoid", x, alpha=1 / 6, beta=0.5, name=f"{name}.gate")
            return graph.add_node("Mul", x, multiplier, name=name)
        case nn.Mish():
            multiplier = graph.add_node(
                "Tanh", graph.add_node("Softplus", x, name=f"{name}.softplus"), name=f"{name}.gate"
            )
            return graph.add_node("Mul", x, multiplier, name=name)
    raise InputError(f"{name} is a {type(layer).__name__}, which has no ONNX form here")


def _lower_attention(graph: Graph, layer: nn.MultiheadAttention, name: str, *inputs: str) -> str:
    """Lower attention. Query, key and value are [length, batch, channels]; the products run on [batch, head, ., .]."""
    layouts = {"query": (1, 2, 0, 3), "key": (1, 2, 3, 0), "value": (1, 2, 0, 3)}
    parts = zip(layouts.items(), inputs, layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3), strict=True)
    heads = []
    for (role, layout), x, weight, bias in parts:
        projected = _lower_linear(graph, x, weight, bias, f"{name}.{role}")
        split = graph.add_node(
            "Reshape", projected, to_int64(0, 0, layer.num_heads, layer.head_dim), name=f"{name}.split"
        )
        heads.append(graph.add_node("Transpose", split, perm=layout, name=f"{name}.heads"))
    query, key, value = heads
    query = graph.add_node("Mul", query, to_float32(layer.head_dim**-0.5), name=f"{name}.scale")
    weights = graph.add_node(
        "Softmax", graph.add_node("MatMul", query, key, name=f"{name}.scores"), axis=3, name=f"{name}.softmax"
    )
    mixed = graph.add_node("MatMul", weights, value, name=f"{name}.mix")
    tokens = graph.add_node("Transpose", mixed, perm=(2, 0, 1, 3), name=f"{name}.tokens")
    merged = graph.add_node("Reshape", tokens, to_int64(0, 0, layer.embed_dim), name=f"{name}.merge")
    return _lower_linear(graph, merged, layer.out_proj.weight, layer.out_proj.bias, name)


def _lower_linear(graph: Graph, x: str, weight: torch.Tensor, bias: torch.Tensor | None, name: str) -> str:
    product = graph.add_node("MatMul", x, _to_array(weight.T), name=name)
    return product if bias is None else graph.add_node("Add", product, _to_array(bias), name=f"{name}.bias")


def _get_window_attributes(layer: nn.Conv2d | nn.ConvTranspose2d | nn.MaxPool2d) -> dict[str, Any]:
    return {
        "kernel_shape": _to_pair(layer.kernel_size),
        "strides": _to_pair(layer.stride),
        "dilations": _to_pair(layer.dilation),
        "pads": _to_pair(layer.padding) * 2,
    }


def _to_pair(value: Any) -> list[Any]:
    return list(np.broadcast_to(value, 2).tolist())


def _to_array(tensor: Any) -> Array:
    return np.ascontiguousarray(tensor.detach().numpy())
