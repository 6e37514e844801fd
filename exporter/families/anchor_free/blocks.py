"""The convolutional blocks of the anchor-free families. A constructor takes built children under their stored names."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from exporter.model.operators import resize_like
from exporter.model.reparameterization import ParallelConvolutions


def compute_halves(block: Any, x: Tensor) -> Any:
    """Apply `block`, a `Conv`, and return the two halves of its output channels."""
    channel_count = block.conv.out_channels
    halves = block(x).split((channel_count - channel_count // 2, channel_count // 2), 1)
    return halves[0], halves[1]


def concatenate_chain(outputs: Sequence[Tensor], layers: Iterable[nn.Module]) -> Tensor:
    """Apply each of `layers` to the latest output, and concatenate `outputs` and all the results."""
    chain = list(outputs)
    for layer in layers:
        chain.append(layer(chain[-1]))
    return torch.cat(chain, 1)


class C2(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module, m: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2, self.m = cv1, cv2, m

    def forward(self, x: Tensor) -> Tensor:
        first, second = compute_halves(self.cv1, x)
        return self.cv2(torch.cat([self.m(first), second], 1))


class C2f(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module, m: nn.ModuleList) -> None:
        super().__init__()
        self.cv1, self.cv2, self.m = cv1, cv2, m

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(concatenate_chain(compute_halves(self.cv1, x), self.m))


class SCDown(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2 = cv1, cv2

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(self.cv1(x))


class CIB(nn.Module):
    def __init__(self, cv1: nn.Module, add: bool) -> None:
        super().__init__()
        self.cv1, self.add = cv1, add

    def forward(self, x: Tensor) -> Tensor:
        return x + self.cv1(x) if self.add else self.cv1(x)


class RepVGGDW(ParallelConvolutions):
    """A fused checkpoint has no `conv1`."""

    def __init__(self, act: nn.Module, conv: nn.Module, conv1: nn.Module | None = None) -> None:
        super().__init__(act, conv=conv, conv1=conv1)


class RepConv(ParallelConvolutions):
    """A fused checkpoint has only `conv`."""

    def __init__(
        self,
        act: nn.Module,
        conv: nn.Module | None = None,
        conv1: nn.Module | None = None,
        conv2: nn.Module | None = None,
        bn: nn.Module | None = None,
    ) -> None:
        super().__init__(act, conv=conv, conv1=conv1, conv2=conv2, bn=bn)


class ELAN(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module, cv3: nn.Module, cv4: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2, self.cv3, self.cv4 = cv1, cv2, cv3, cv4

    def forward(self, x: Tensor) -> Tensor:
        return self.cv4(concatenate_chain(compute_halves(self.cv1, x), (self.cv2, self.cv3)))


class SPPELAN(nn.Module):
    """`cv2`, `cv3` and `cv4` are pooling layers."""

    def __init__(self, cv1: nn.Module, cv2: nn.Module, cv3: nn.Module, cv4: nn.Module, cv5: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2, self.cv3, self.cv4, self.cv5 = cv1, cv2, cv3, cv4, cv5

    def forward(self, x: Tensor) -> Tensor:
        return self.cv5(concatenate_chain([self.cv1(x)], (self.cv2, self.cv3, self.cv4)))


class AConv(nn.Module):
    def __init__(self, cv1: nn.Module) -> None:
        super().__init__()
        self.cv1 = cv1

    def forward(self, x: Tensor) -> Tensor:
        return self.cv1(nn.functional.avg_pool2d(x, 2, 1))


class ADown(nn.Module):
    """Only native checkpoints store `pool`."""

    def __init__(self, cv1: Any, cv2: Any, pool: nn.Module | None = None) -> None:
        super().__init__()
        self.cv1, self.cv2, self.pool = cv1, cv2, pool or nn.MaxPool2d(3, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        averaged: Any = nn.functional.avg_pool2d(x, 2, 1)
        halves = averaged.split((self.cv1.conv.in_channels, self.cv2.conv.in_channels), 1)
        return torch.cat([self.cv1(halves[0]), self.cv2(self.pool(halves[1]))], 1)


class CBLinear(nn.Module):
    """Returns a tuple of maps with `c2s` channels."""

    def __init__(self, conv: nn.Module, c2s: Sequence[int]) -> None:
        super().__init__()
        self.conv, self.c2s = conv, tuple(c2s)

    def forward(self, x: Tensor) -> Any:
        return self.conv(x).split(self.c2s, 1)


class CBFuse(nn.Module):
    """Adds member `idx[j]` of each earlier input `j`, a `CBLinear` output, to the last input."""

    def __init__(self, idx: Sequence[int]) -> None:
        super().__init__()
        self.idx = tuple(idx)

    def forward(self, inputs: list[Any]) -> Any:
        *groups, last = inputs
        return sum((resize_like(group[index], last) for group, index in zip(groups, self.idx, strict=False)), last)
