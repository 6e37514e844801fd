"""YOLOv5's activations that have parameters."""

import torch
from torch import Tensor, nn


class FReLU(nn.Module):
    def __init__(self, conv: nn.Module, bn: nn.Module) -> None:
        super().__init__()
        self.conv, self.bn = conv, bn

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(x, self.bn(self.conv(x)))


class AconC(nn.Module):
    """A smooth maximum of two lines through zero, with slopes `p1` and `p2`. `beta` sets its sharpness."""

    def __init__(self, p1: nn.Parameter, p2: nn.Parameter, beta: nn.Parameter) -> None:
        super().__init__()
        self.p1, self.p2, self.beta = p1, p2, beta

    def forward(self, x: Tensor) -> Tensor:
        return _compute_smooth_maximum(x, self.p1, self.p2, self.beta)


class MetaAconC(nn.Module):
    """`AconC` with the sharpness computed from the channel means."""

    def __init__(self, p1: nn.Parameter, p2: nn.Parameter, fc1: nn.Module, fc2: nn.Module) -> None:
        super().__init__()
        self.p1, self.p2, self.fc1, self.fc2 = p1, p2, fc1, fc2

    def forward(self, x: Tensor) -> Tensor:
        sharpness = self.fc2(self.fc1(nn.functional.adaptive_avg_pool2d(x, 1))).sigmoid()
        return _compute_smooth_maximum(x, self.p1, self.p2, sharpness)


def _compute_smooth_maximum(x: Tensor, p1: Tensor, p2: Tensor, sharpness: Tensor) -> Tensor:
    difference = x * (p1 - p2)
    return difference * (difference * sharpness).sigmoid() + x * p2
