"""The attention blocks of YOLOv10 and later. A constructor takes built children under their stored names."""

import torch
from torch import Tensor, nn

from exporter.families.anchor_free.blocks import compute_halves, concatenate_chain
from exporter.model.operators import apply_attention


class Attention(nn.Module):
    """Self-attention over a map's cells. `pe`, a depthwise convolution of the values, encodes position.

    Area attention stores `area`, and neither `key_dim` nor `scale`.
    """

    def __init__(
        self,
        qkv: nn.Module,
        proj: nn.Module,
        pe: nn.Module,
        num_heads: int,
        head_dim: int,
        key_dim: int | None = None,
        scale: float | None = None,
        area: int = 1,
    ) -> None:
        super().__init__()
        self.qkv, self.proj, self.pe = qkv, proj, pe
        self.num_heads, self.head_dim, self.key_dim, self.area = num_heads, head_dim, key_dim or head_dim, area
        self.scale = scale or self.key_dim**-0.5

    def forward(self, x: Tensor) -> Tensor:
        maps = apply_attention(self.qkv(x), self.num_heads, self.key_dim, self.head_dim, self.scale, self.area)
        return self.proj(maps[0] + self.pe(maps[1]))


def _apply_residual_layers(x: Tensor, *layers: nn.Module) -> Tensor:
    for layer in layers:
        x = x + layer(x)
    return x


class PSABlock(nn.Module):
    def __init__(self, attn: nn.Module, ffn: nn.Module, add: bool) -> None:
        super().__init__()
        self.attn, self.ffn, self.add = attn, ffn, add

    def forward(self, x: Tensor) -> Tensor:
        return _apply_residual_layers(x, self.attn, self.ffn) if self.add else self.ffn(self.attn(x))


class ABlock(nn.Module):
    def __init__(self, attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.attn, self.mlp = attn, mlp

    def forward(self, x: Tensor) -> Tensor:
        return _apply_residual_layers(x, self.attn, self.mlp)


class C2PSA(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module, m: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2, self.m = cv1, cv2, m

    def forward(self, x: Tensor) -> Tensor:
        first, second = compute_halves(self.cv1, x)
        return self.cv2(torch.cat([first, self.m(second)], 1))


class PSA(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module, attn: nn.Module, ffn: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2, self.attn, self.ffn = cv1, cv2, attn, ffn

    def forward(self, x: Tensor) -> Tensor:
        first, second = compute_halves(self.cv1, x)
        return self.cv2(torch.cat([first, _apply_residual_layers(second, self.attn, self.ffn)], 1))


class A2C2f(nn.Module):
    """With `gamma`, the result is a residual that is scaled per channel."""

    def __init__(self, cv1: nn.Module, cv2: nn.Module, m: nn.ModuleList, gamma: nn.Parameter | None = None) -> None:
        super().__init__()
        self.cv1, self.cv2, self.m, self.gamma = cv1, cv2, m, gamma

    def forward(self, x: Tensor) -> Tensor:
        result = self.cv2(concatenate_chain([self.cv1(x)], self.m))
        return result if self.gamma is None else x + result * self.gamma.reshape(-1, 1, 1)
