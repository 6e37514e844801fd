"""The channels, stride and receptive field of each feature map, inferred from the graph. None means unknown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto

from exporter.core.boxes import Size
from exporter.graph.core import Graph, get_attributes
from exporter.graph.qdq import DEQUANTIZE, QUANTIZE, get_constants_for_shapes

_BROADCASTING_OPS = ("Add", "Sub", "Mul", "Div", "Max")
PER_PIXEL = {
    *_BROADCASTING_OPS,
    *("Cast", "Identity", "BatchNormalization", "Elu", "Selu", "PRelu", "Erf", QUANTIZE, DEQUANTIZE),
    *("Sigmoid", "Relu", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish", "Softplus", "Tanh", "Mish"),
}


@dataclass(frozen=True)
class Geometry:
    channels: int | None = None
    stride: float | None = None
    receptive_field: tuple[int, int] | None = None
    """Along either axis, cell `j` depends only on input pixels `stride * j - before` to `stride * j + after`,
    and in the same way for every `j` whose pixels are all inside the image."""
    has_exact_grid: bool = False
    """Whether the map is certain to have one cell per stride of the input, with none gained or lost at the edges."""
    lacks_last_cell: bool = False
    """The exception to `has_exact_grid` after an unpadded 2x2 window at stride 1. A strided window can undo it."""

    def get_grid_size(self, size: Size) -> Size | None:
        """Return the map's size for an input of `size`, or None if that is not certain."""
        if self.lacks_last_cell:
            return None
        if not self.has_exact_grid or not self.stride or size[0] % self.stride or size[1] % self.stride:
            return None
        return int(size[0] / self.stride), int(size[1] / self.stride)


def trace_geometry(graph: Graph) -> dict[str, Geometry]:
    """Return the geometry of the input and of every tensor that a node produces."""
    known = {graph.inputs[0].name: Geometry(3, 1, (0, 0), has_exact_grid=True)}
    graph = replace(graph, constants=get_constants_for_shapes(graph))
    for node in graph.nodes:
        inputs = [known[name] for name in node.input if name in known]
        geometry = _infer_output_geometry(node, inputs, graph) if inputs else Geometry()
        known.update(dict.fromkeys(node.output, geometry))
        if inputs and (sizes := get_channel_split(node, graph, inputs[0].channels)):
            known.update(
                {name: replace(geometry, channels=size) for name, size in zip(node.output, sizes, strict=True)}
            )
    return known


def find_deepest_stride(geometry: Mapping[str, Geometry], level_strides: Sequence[int]) -> int | None:
    """Return the largest stride of any map if it exceeds every one of `level_strides`, else None."""
    deepest = int(max(item.stride or 0 for item in geometry.values()))
    return deepest if deepest > max(level_strides) else None


def get_channel_split(node: NodeProto, graph: Graph, channel_count: int | None) -> list[int] | None:
    """Return the channel count of each output of a Split along axis 1, or None for another node or unknown counts."""
    if node.op_type != "Split" or (options := get_attributes(node)).get("axis") != 1:
        return None
    if len(node.input) > 1:
        return graph.constants[node.input[1]].tolist() if node.input[1] in graph.constants else None
    if channel_count and not channel_count % len(node.output):
        options.setdefault("split", [channel_count // len(node.output)] * len(node.output))
    return options.get("split")


def is_batch_independent(graph: Graph) -> bool:
    """Return whether no node can hold a batch size as a constant."""
    batch_independent_ops = {*PER_PIXEL, "Conv", "ConvTranspose", "MaxPool", "AveragePool", "Pad"}
    return all(
        (node.op_type in batch_independent_ops and not has_constant_map(node, graph))
        or (node.op_type in ("Concat", "Split") and get_attributes(node).get("axis") == 1)
        or (node.op_type == "Resize" and get_resize_scale(node, graph) is not None)
        or (node.op_type == "Slice" and _get_slice_step(node, graph) is not None)
        for node in graph.nodes
    )


def _infer_output_geometry(node: NodeProto, inputs: list[Geometry], graph: Graph) -> Geometry:
    first, options = inputs[0], get_attributes(node)
    weights = graph.constants.get(node.input[1]) if len(node.input) > 1 else None
    if node.op_type in PER_PIXEL:
        channels = first.channels if all(geometry.channels == first.channels for geometry in inputs) else None
        merged = replace(_merge_geometries(inputs), channels=channels)
        return replace(merged, receptive_field=None) if has_constant_map(node, graph) else merged
    if node.op_type == "Concat" and options["axis"] == 1 and len(inputs) == len(node.input):
        counts = [geometry.channels or 0 for geometry in inputs]
        return replace(_merge_geometries(inputs), channels=sum(counts) if all(counts) else None)
    if node.op_type == "Conv" and weights is not None:
        return replace(_infer_window_geometry(node, first, weights.shape[2:]), channels=weights.shape[0])
    if _slices_channels(node, graph):
        return replace(first, channels=None)
    if node.op_type in ("MaxPool", "AveragePool"):
        return _infer_window_geometry(node, first, tuple(options["kernel_shape"]))
    if node.op_type == "Pad":
        return Geometry(None, first.stride)
    if node.op_type == "ConvTranspose":
        return _rescale_geometry(None, first, 1 / options.get("strides", [1])[0])
    if node.op_type == "DepthToSpace":
        return _rescale_geometry(
            first.channels and first.channels // options["blocksize"] ** 2, first, 1 / options["blocksize"]
        )
    if node.op_type == "Resize":
        scale = get_resize_scale(node, graph)
        return replace(
            _rescale_geometry(first.channels, first, scale and 1 / scale),
            has_exact_grid=first.has_exact_grid and not first.lacks_last_cell,
        )
    if node.op_type == "Slice" and (step := _get_slice_step(node, graph)):
        return _rescale_geometry(first.channels, first, step)
    return Geometry()


def _merge_geometries(inputs: list[Geometry]) -> Geometry:
    """Merge maps that are concatenated or added. They have one size, so one known grid determines the others."""
    strides = {geometry.stride for geometry in inputs} - {None}
    stride = strides.pop() if len(strides) == 1 else None
    receptive_fields = [geometry.receptive_field for geometry in inputs if geometry.receptive_field]
    has_exact_grid = any(geometry.has_exact_grid for geometry in inputs)
    merged = Geometry(None, stride, None, has_exact_grid, any(geometry.lacks_last_cell for geometry in inputs))
    if stride is None or len(receptive_fields) < len(inputs):
        return merged
    return replace(
        merged,
        receptive_field=(max(before for before, _ in receptive_fields), max(after for _, after in receptive_fields)),
    )


def _infer_window_geometry(node: NodeProto, source: Geometry, kernel: tuple[int, ...]) -> Geometry:
    options = get_attributes(node)
    steps, pads = options.get("strides", [1]), options.get("pads", [0])
    if source.stride is None or len(set(steps)) > 1:
        return Geometry(source.channels)
    step, pad, extent = steps[0], pads[0], (kernel[0] - 1) * options.get("dilations", [1])[0]
    square = all(len(set(values)) == 1 for values in (kernel, pads, options.get("dilations", [1])))
    lost_cell_count = extent - 2 * pad + source.lacks_last_cell
    lacks_last_cell = lost_cell_count == step == 1
    is_explicit = options.get("auto_pad", b"NOTSET") == b"NOTSET" and not options.get("ceil_mode")
    if not square or not is_explicit or not (0 <= lost_cell_count < step or lacks_last_cell):
        return Geometry(source.channels, source.stride * step)
    if source.receptive_field is None:
        return Geometry(source.channels, source.stride * step, None, source.has_exact_grid, lacks_last_cell)
    cell = int(source.stride)
    receptive_field = source.receptive_field[0] + pad * cell, source.receptive_field[1] + (extent - pad) * cell
    return Geometry(source.channels, cell * step, receptive_field, source.has_exact_grid, lacks_last_cell)


def _rescale_geometry(channels: int | None, source: Geometry, factor: float | None) -> Geometry:
    return Geometry(channels, source.stride * factor if source.stride and factor else None)


def has_constant_map(node: NodeProto, graph: Graph) -> bool:
    return node.op_type in _BROADCASTING_OPS and any(
        graph.constants[name].size > 1 for name in node.input if name in graph.constants
    )


def get_resize_scale(node: NodeProto, graph: Graph) -> float | None:
    scales = graph.constants.get(node.input[2]) if len(node.input) == 3 else None
    if scales is None or scales.shape != (4,) or scales.tolist() != [1, 1, scales[2], scales[2]]:
        return None
    return float(scales[2])


def _slices_channels(node: NodeProto, graph: Graph) -> bool:
    if node.op_type == "Split":
        return get_attributes(node).get("axis") == 1
    axes = graph.constants.get(node.input[3]) if node.op_type == "Slice" and len(node.input) > 3 else None
    return axes is not None and axes.tolist() == [1]


def _get_slice_step(node: NodeProto, graph: Graph) -> int | None:
    """Return the row step of a Slice that keeps the batch and channel axes whole, else None."""
    if len(node.input) != 5 or any(name not in graph.constants for name in node.input[3:]):
        return None
    steps = dict(zip(*(graph.constants[name].tolist() for name in node.input[3:]), strict=True))
    return int(steps.get(2, 1)) if set(steps) <= {2, 3} else None
