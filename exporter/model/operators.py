"""Operations that depend on a tensor's shape. The tracer records each as one call, which has its own ONNX form."""

from torch import Tensor
from torch.nn import functional


def apply_attention(
    qkv: Tensor, head_count: int, key_dim: int, value_dim: int, scale: float, area_count: int
) -> tuple[Tensor, Tensor]:
    """Return the result of self-attention over the cells of the map `qkv`, and its values, both as maps.

    Per head, the channels of `qkv` are `key_dim` of query, `key_dim` of key and `value_dim` of value. The cells, in
    row order, form `area_count` equal runs, and attention stays within a run.
    """
    batch_size, _, height, width = qkv.shape
    areas = qkv.reshape(batch_size, head_count, 2 * key_dim + value_dim, area_count, -1)
    query, key, value = areas.permute(0, 1, 3, 2, 4).split([key_dim, key_dim, value_dim], 3)  # type: ignore[no-untyped-call, unused-ignore]
    weights = ((query * scale).mT @ key).softmax(dim=-1)
    attended, values = (
        tensor.transpose(2, 3).reshape(batch_size, -1, height, width) for tensor in (value @ weights.mT, value)
    )
    return attended, values


def resize_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Resize `tensor` by nearest neighbor to the size of `reference`, which has the same channel count."""
    return functional.interpolate(tensor, reference.shape[2:])
