"""A mutable ONNX graph: a list of nodes in topological order, and constants as arrays."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

Array = NDArray[Any]
Operand = str | Array
"""A tensor's name, or a new constant."""

NEAREST: dict[str, Any] = {
    "mode": b"nearest",
    "coordinate_transformation_mode": b"asymmetric",
    "nearest_mode": b"floor",
}
"""The attributes of a Resize that equals PyTorch's nearest-neighbor mode."""
_MIN_EXTERNAL_ELEMENTS = 4096


@dataclass(frozen=True)
class NodeOrigin:
    block_index: int
    layer: str
    """The layer or operation that the node computes, or is part of."""


@dataclass
class Graph:
    opset: int
    inputs: list[ValueInfoProto] = field(default_factory=list)
    outputs: list[ValueInfoProto] = field(default_factory=list)
    nodes: list[NodeProto] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    used_names: set[str] = field(default_factory=set)
    """Every name in use, of a tensor or a node."""
    origins: dict[str, NodeOrigin] = field(default_factory=dict)
    """By node name, in a graph that was lowered from a network."""

    @classmethod
    def from_model(cls, model: onnx.ModelProto) -> "Graph":
        """Convert `model`. Initializers, Constant nodes and their aliases all become `constants`."""
        source = model.graph
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
        nodes = []
        for node in source.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif node.op_type == "Identity" and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
            else:
                nodes.append(copy_message(node))
        inputs = [copy_message(value) for value in source.input if value.name not in constants]
        used_names = {
            *constants,
            *(value.name for value in inputs),
            *(name for node in nodes for name in (node.name, *node.output)),
        }
        return cls(
            get_opset(model), inputs, [copy_message(value) for value in source.output], nodes, constants, used_names
        )

    def to_model(self) -> onnx.ModelProto:
        graph = self.prune_unused()
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(
            helper.make_graph(graph.nodes, "yolo", graph.inputs, graph.outputs),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
        )
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in graph.constants.items())
        return model

    def serialize_model(self) -> bytes:
        return bytes(self.to_model().SerializeToString())

    def serialize_with_external_weights(self) -> tuple[bytes, dict[str, Array]]:
        """Return the model with its large constants marked as external, and those arrays. This avoids copying them."""
        graph = self.prune_unused()
        large = {name: array for name, array in graph.constants.items() if array.size >= _MIN_EXTERNAL_ELEMENTS}
        model = replace(
            graph, constants={name: graph.constants[name] for name in graph.constants.keys() - large}
        ).to_model()
        for name, array in large.items():
            data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=data_type, data_location="EXTERNAL"
            )
            tensor.external_data.add(key="location", value="memory")
        return bytes(model.SerializeToString()), {name: np.ascontiguousarray(array) for name, array in large.items()}

    def copy_graph(self, nodes: Iterable[NodeProto] | None = None) -> "Graph":
        """Return a shallow copy. Nodes and arrays are shared: replace them, never edit them."""
        node_list = list(self.nodes if nodes is None else nodes)
        return Graph(
            self.opset,
            [*self.inputs],
            [*self.outputs],
            node_list,
            {**self.constants},
            {*self.used_names},
            {**self.origins},
        )

    def prune_unused(self) -> "Graph":
        """Return a copy with only the nodes and constants that the outputs depend on."""
        input_names = {value.name for value in self.inputs}
        needed = {value.name for value in self.outputs}
        nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.output) - input_names:
                nodes.append(node)
                needed.update(node.input)
        constants = {name: array for name, array in self.constants.items() if name in needed}
        return replace(self.copy_graph(reversed(nodes)), constants=constants)

    def get_producers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output}

    def add_node(self, op: str, *operands: Operand, name: str | None = None, **attributes: Any) -> str:
        """Append a node and return its output's name, which is `name` or a numbered variant of it."""
        output = self._reserve_unique_name(name or op.lower())
        inputs = [self._register_operand(operand, f"{output}.{index}") for index, operand in enumerate(operands)]
        self.nodes.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    def rename_last_output(self, name: str) -> None:
        """Rename the last node's output to `name`, so that it replaces that tensor's producer."""
        self.nodes[-1].output[0] = name

    def add_resize(self, tensor: str, scales: Sequence[float], name: str | None = None, **attributes: Any) -> str:
        """Append a Resize of height and width. Before opset 13 its unused region operand is not optional."""
        region = "" if self.opset >= 13 else to_float32()
        return self.add_node("Resize", tensor, region, to_float32(1, 1, *scales), name=name, **attributes)

    def add_split(self, tensor: str, sizes: Sequence[int], axis: int, name: str) -> list[str]:
        """Append a Split, and return its outputs. Before opset 13 `sizes` is an attribute.

        Unequal parts are Slices, because OpenCV before 4.7 ignores `sizes`.
        """
        if len(set(sizes)) > 1:
            bounds = itertools.pairwise(map(to_int64, itertools.accumulate(sizes, initial=0)))
            return [self.add_node("Slice", tensor, start, stop, to_int64(axis), name=name) for start, stop in bounds]
        if self.opset >= 13:
            first = self.add_node("Split", tensor, to_int64(*sizes), axis=axis, name=name)
        else:
            first = self.add_node("Split", tensor, split=sizes, axis=axis, name=name)
        self.nodes[-1].output.extend(self._reserve_unique_name(first) for _ in sizes[1:])
        return list(self.nodes[-1].output)

    def add_reduction(self, op: str, tensor: str, axis: int, name: str, **attributes: Any) -> str:
        """Append a reduction. Its axes are an input from opset 13 for ReduceSum, and from 18 for the others."""
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return self.add_node(op, tensor, to_int64(axis), name=name, **attributes)
        return self.add_node(op, tensor, axes=[axis], name=name, **attributes)

    def add_top_k(self, tensor: str, count: int, axis: int, name: str) -> tuple[str, str]:
        """Append a TopK, and return its values and its indices."""
        values = self.add_node("TopK", tensor, to_int64(count), axis=axis, name=name)
        self.nodes[-1].output.append(self._reserve_unique_name(f"{values}.order"))
        return values, self.nodes[-1].output[1]

    def rename_tensor(self, old_name: str, new_name: str) -> "Graph":
        """Return a copy in which the output `old_name` of a node is `new_name` wherever it occurs."""
        graph = self.copy_graph()
        for index, node in enumerate(graph.nodes):
            if old_name in node.input or old_name in node.output:
                graph.nodes[index] = renamed = copy_message(node)
                for names in (renamed.input, renamed.output):
                    names[:] = [new_name if name == old_name else name for name in names]
        graph.outputs = [copy_message(value) for value in self.outputs]
        for value in graph.outputs:
            value.name = new_name if value.name == old_name else value.name
        graph.used_names.add(new_name)
        return graph

    def _register_operand(self, operand: Operand, name: str) -> str:
        if isinstance(operand, str):
            return operand
        name = self._reserve_unique_name(name)
        self.constants[name] = operand
        return name

    def _reserve_unique_name(self, stem: str) -> str:
        name, count = stem, 0
        while name in self.used_names:
            count += 1
            name = f"{stem}_{count}"
        self.used_names.add(name)
        return name


def to_int64(*values: int) -> Array:
    return np.array(values, np.int64)


def to_float32(*values: float) -> Array:
    return np.array(values, np.float32)


def declare_tensor(name: str, shape: Sequence[int | str | None] | None, dtype: Any = np.float32) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def get_dims(value: ValueInfoProto) -> list[int | None]:
    """Return a declared tensor's dimensions, with None for dynamic ones."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def get_dtype(value: ValueInfoProto) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_opset(model: onnx.ModelProto) -> int:
    return next(int(entry.version) for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def copy_message(message: Any) -> Any:
    """Copy a protobuf message, so that it does not keep its parent and all the weights alive."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def replace_inputs(node: NodeProto, inputs: Iterable[str]) -> NodeProto:
    """Return a copy of `node` with other inputs."""
    copy: NodeProto = copy_message(node)
    copy.input[:] = list(inputs)
    return copy


def is_pointwise(node: NodeProto, graph: Graph) -> bool:
    """Return whether `node` is an ungrouped, unpadded 1x1 convolution with stride 1 and constant weights."""
    if node.op_type != "Conv" or any(name not in graph.constants for name in node.input[1:]):
        return False
    options = get_attributes(node)
    return (
        graph.constants[node.input[1]].shape[2:] == (1, 1)
        and options.get("group", 1) == 1
        and max(options.get("strides", [1])) == 1
        and not any(options.get("pads", []))
    )


def is_plain_3x3(node: NodeProto, graph: Graph) -> bool:
    """Return whether `node` is an ungrouped 3x3 convolution with constant weights that keeps its input's size."""
    if node.op_type != "Conv" or any(name not in graph.constants for name in node.input[1:]):
        return False
    options = get_attributes(node)
    factors = [options.get("group", 1), *options.get("strides", []), *options.get("dilations", [])]
    return graph.constants[node.input[1]].shape[2:] == (3, 3) and set(factors) == {1} and options.get("pads") == [1] * 4


def is_flat_standard_graph(model: onnx.ModelProto) -> bool:
    """Return whether `Graph` can hold `model`: standard operators from opset 11 on, and no subgraphs."""
    nested = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)
    return get_opset(model) >= 11 and not any(
        node.domain or any(attribute.type in nested for attribute in node.attribute) for node in model.graph.node
    )
