"""The ONNX form of `exporter.model.operators`. No node holds the batch size or the map size as a constant."""

from exporter.graph.core import NEAREST, Graph, to_float32, to_int64


def lower_attention(
    graph: Graph, name: str, qkv: str, head_count: int, key_dim: int, value_dim: int, scale: float, area_count: int
) -> tuple[str, str]:
    """Lower `apply_attention`. Areas become further heads, so that every product has the rank 4 that runtimes fuse."""

    def reshape_tensor(tensor: str, *shape: int) -> str:
        return graph.add_node("Reshape", tensor, to_int64(0, *shape), name=f"{name}.reshape")

    def swap_axes(tensor: str, *perm: int) -> str:
        return graph.add_node("Transpose", tensor, perm=perm, name=f"{name}.transpose")

    def restore_map(heads: str) -> str:
        if area_count > 1:
            heads = swap_axes(reshape_tensor(heads, area_count, head_count * value_dim, -1), 0, 2, 1, 3)
        return graph.add_node("Reshape", heads, map_shape, name=f"{name}.map")

    qkv_shape = graph.add_node("Shape", qkv, name=f"{name}.shape")
    size = graph.add_node("Slice", qkv_shape, to_int64(2), to_int64(4), name=name)
    map_shape = graph.add_node("Concat", to_int64(0, head_count * value_dim), size, axis=0, name=f"{name}.shape")
    if area_count > 1:
        channel_count = head_count * (2 * key_dim + value_dim)  # OpenCV 5 fails if this axis is copied with a 0
        qkv = swap_axes(reshape_tensor(qkv, channel_count, area_count, -1), 0, 2, 1, 3)
    heads = reshape_tensor(qkv, area_count * head_count, 2 * key_dim + value_dim, -1)
    query, key, value = graph.add_split(heads, (key_dim, key_dim, value_dim), axis=2, name=f"{name}.split")
    query = graph.add_node("Mul", swap_axes(query, 0, 1, 3, 2), to_float32(scale), name=f"{name}.scale")
    scores = graph.add_node("MatMul", query, key, name=f"{name}.scores")
    weights = graph.add_node("Softmax", scores, axis=3, name=f"{name}.softmax")
    attended = graph.add_node("MatMul", weights, swap_axes(value, 0, 1, 3, 2), name=f"{name}.attended")
    return restore_map(swap_axes(attended, 0, 1, 3, 2)), restore_map(value)


def lower_resize_like(graph: Graph, name: str, tensor: str, reference: str) -> str:
    """Lower `resize_like`. The unused operands are empty: before opset 13 and in OpenCV 4.5 they are not optional."""
    unused = to_float32()
    shape = graph.add_node("Shape", reference, name=f"{name}.shape")
    return graph.add_node("Resize", tensor, unused, unused, shape, name=f"{name}.resize", **NEAREST)
