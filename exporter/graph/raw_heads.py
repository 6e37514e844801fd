"""A graph that ends at its network's outputs, for compilers that cannot take the decode."""

from collections.abc import Sequence

import onnx

from exporter.core.manifest import Manifest
from exporter.errors import InputError
from exporter.graph.core import Graph, declare_tensor
from exporter.graph.outputs import declare_outputs


def remove_decode(graph: Graph, logits: Sequence[str]) -> Graph:
    """Return `graph` with the FP32 form of each of `logits` in place of its first output."""
    casts = {node.input[0]: node.output[0] for node in graph.nodes if node.op_type == "Cast"}
    result = graph.copy_graph()
    result.outputs[:1] = [declare_tensor(casts.get(name, name), None) for name in logits]
    inferred_outputs = onnx.shape_inference.infer_shapes(result.to_model()).graph.output
    for index, output in enumerate(inferred_outputs[: len(logits)]):
        dims = [dim.dim_value or dim.dim_param for dim in output.type.tensor_type.shape.dim] or [""] * 4
        names = "batch", "channels", f"height{index}", f"width{index}"
        shape = [dim if isinstance(dim, int) else name for dim, name in zip(dims, names, strict=True)]
        result.outputs[index] = declare_tensor(output.name, shape)
    return result.prune_unused()


def restore_decode(graph: Graph, manifest: Manifest) -> Graph:
    """The inverse of `remove_decode`, with the decode that the manifest's head describes."""
    if (names := tuple(output.name for output in graph.outputs)) != manifest.raw_outputs:
        raise InputError(f"its outputs are {list(names)}, and its manifest names {list(manifest.raw_outputs)}")
    result, head, size = graph.copy_graph(), manifest.head, manifest.imgsz
    logits = list(names[: head.logit_tensor_count])
    head.family.append_decode(result, logits, head, None if manifest.dynamic else size, manifest.outputs.names[0])
    declare_outputs(
        result, head, None if manifest.dynamic else manifest.batch_size, size, dynamic_size=manifest.dynamic
    )
    return result
