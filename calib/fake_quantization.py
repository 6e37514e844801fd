"""Symmetric INT8 in floating point, as QuantizeLinear and DequantizeLinear compute it."""

import torch
from torch import Tensor, nn

INT8_MAX = 127
_FP16 = torch.finfo(torch.float16)


def to_scale(steps: Tensor) -> Tensor:
    """Round `steps` to normal FP16 numbers, because scales are stored in FP16."""
    return steps.clamp(_FP16.tiny, _FP16.max / (INT8_MAX + 1)).half().float()


def fake_quantize(values: Tensor, scale: Tensor, minimum: int = -INT8_MAX - 1) -> Tensor:
    """Quantize to INT8 with `scale`, then dequantize. The gradient passes straight through the rounding."""
    steps = (values / scale).clamp_(minimum, INT8_MAX)
    if not steps.requires_grad:
        return steps.round_().mul_(scale)
    return (steps + (steps.round() - steps).detach()) * scale


class FakeQuantize(nn.Module):
    """Quantize to INT8 with `scale`, then dequantize."""

    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        return fake_quantize(x, self.scale)
