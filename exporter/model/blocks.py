"""Blocks of YOLOv5, which later families share. A constructor takes built children under their stored names."""

import torch
from torch import Tensor, nn


class Conv(nn.Module):
    def __init__(self, conv: nn.Module, act: nn.Module, bn: nn.Module | None = None) -> None:
        super().__init__()
        self.conv, self.bn, self.act = conv, bn, act

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return self.act(x if self.bn is None else self.bn(x))


class Bottleneck(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module, add: bool) -> None:
        super().__init__()
        self.cv1, self.cv2, self.add = cv1, cv2, add

    def forward(self, x: Tensor) -> Tensor:
        residual = self.cv2(self.cv1(x))
        return x + residual if self.add else residual


class C3(nn.Module):
    def __init__(self, cv1: nn.Module, m: nn.Module, cv2: nn.Module, cv3: nn.Module) -> None:
        super().__init__()
        self.cv1, self.m, self.cv2, self.cv3 = cv1, m, cv2, cv3

    def forward(self, x: Tensor) -> Tensor:
        main_branch = self.m(self.cv1(x))
        return self.cv3(torch.cat([main_branch, self.cv2(x)], 1))


class BottleneckCSP(nn.Module):
    def __init__(
        self,
        cv1: nn.Module,
        m: nn.Module,
        cv3: nn.Module,
        cv2: nn.Module,
        bn: nn.Module,
        act: nn.Module,
        cv4: nn.Module,
    ) -> None:
        super().__init__()
        self.cv1, self.m, self.cv3, self.cv2, self.bn, self.act, self.cv4 = cv1, m, cv3, cv2, bn, act, cv4

    def forward(self, x: Tensor) -> Tensor:
        main_branch = self.cv3(self.m(self.cv1(x)))
        concatenated = torch.cat([main_branch, self.cv2(x)], 1)
        return self.cv4(self.act(self.bn(concatenated)))


class SPP(nn.Module):
    """Concatenates the input with the outputs of parallel pooling layers."""

    def __init__(self, cv1: nn.Module, m: nn.ModuleList, cv2: nn.Module) -> None:
        super().__init__()
        self.cv1, self.m, self.cv2 = cv1, m, cv2

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.cv1(x)
        return self.cv2(torch.cat([reduced, *(pool(reduced) for pool in self.m)], 1))


class SPPF(nn.Module):
    """Concatenates the input with the results of applying one pooling layer 1 to `n` times."""

    def __init__(self, cv1: nn.Module, m: nn.Module, cv2: nn.Module, n: int = 3, add: bool = False) -> None:
        super().__init__()
        self.cv1, self.m, self.cv2, self.n, self.add = cv1, m, cv2, n, add

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.cv1(x)]
        for _ in range(self.n):
            pooled.append(self.m(pooled[-1]))
        residual = self.cv2(torch.cat(pooled, 1))
        return x + residual if self.add else residual


class Focus(nn.Module):
    PHASES = ((0, 0), (1, 0), (0, 1), (1, 1))

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, row::2, column::2] for row, column in self.PHASES], 1))


class Contract(nn.Module):
    """Space to depth, with channels ordered by row offset, column offset, channel."""

    def __init__(self, gain: int) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        step = self.gain
        return torch.cat([x[:, :, row::step, column::step] for row in range(step) for column in range(step)], 1)


class Expand(nn.Module):
    """The inverse of `Contract`."""

    def __init__(self, gain: int) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        by_channel = x.unflatten(1, (self.gain**2, -1)).transpose(1, 2).flatten(1, 2)  # type: ignore[no-untyped-call, unused-ignore]
        return nn.functional.pixel_shuffle(by_channel, self.gain)


class MixConv2d(nn.Module):
    """Concatenates parallel convolutions with different kernel sizes."""

    def __init__(self, m: nn.ModuleList, bn: nn.Module, act: nn.Module) -> None:
        super().__init__()
        self.m, self.bn, self.act = m, bn, act

    def forward(self, x: Tensor) -> Tensor:
        concatenated = torch.cat([branch(x) for branch in self.m], 1)
        return self.act(self.bn(concatenated))


class GhostConv(nn.Module):
    def __init__(self, cv1: nn.Module, cv2: nn.Module) -> None:
        super().__init__()
        self.cv1, self.cv2 = cv1, cv2

    def forward(self, x: Tensor) -> Tensor:
        primary = self.cv1(x)
        return torch.cat([primary, self.cv2(primary)], 1)


class GhostBottleneck(nn.Module):
    def __init__(self, conv: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.conv, self.shortcut = conv, shortcut

    def forward(self, x: Tensor) -> Tensor:
        residual = self.conv(x)
        return residual + self.shortcut(x)


class Concat(nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.d = d

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat(inputs, self.d)


class Proto(nn.Module):
    def __init__(self, cv1: nn.Module, upsample: nn.Module, cv2: nn.Module, cv3: nn.Module) -> None:
        super().__init__()
        self.cv1, self.upsample, self.cv2, self.cv3 = cv1, upsample, cv2, cv3

    def forward(self, x: Tensor) -> Tensor:
        upsampled = self.upsample(self.cv1(x))
        return self.cv3(self.cv2(upsampled))


class Classify(nn.Module):
    """The classification head. Its only output is the logits."""

    def __init__(self, conv: nn.Module, pool: nn.Module, drop: nn.Module, linear: nn.Module) -> None:
        super().__init__()
        self.conv, self.pool, self.drop, self.linear = conv, pool, drop, linear

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.pool(self.conv(x)).flatten(1)
        return [self.linear(self.drop(features))]


class TransformerBlock(nn.Module):
    def __init__(self, linear: nn.Module, tr: nn.Module, conv: nn.Module | None = None) -> None:
        super().__init__()
        self.conv, self.linear, self.tr = conv, linear, tr

    def forward(self, x: Tensor) -> Tensor:
        features = x if self.conv is None else self.conv(x)
        tokens = features.flatten(2).permute(2, 0, 1)  # length, batch, channels
        tokens = self.tr(tokens + self.linear(tokens))
        return tokens.permute(1, 2, 0).reshape_as(features)


class TransformerLayer(nn.Module):
    def __init__(self, q: nn.Module, k: nn.Module, v: nn.Module, ma: nn.Module, fc1: nn.Module, fc2: nn.Module) -> None:
        super().__init__()
        self.q, self.k, self.v, self.ma, self.fc1, self.fc2 = q, k, v, ma, fc1, fc2

    def forward(self, tokens: Tensor) -> Tensor:
        attended, _ = self.ma(self.q(tokens), self.k(tokens), self.v(tokens), need_weights=False)
        tokens = tokens + attended
        return tokens + self.fc2(self.fc1(tokens))
