"""A small fork's blocks. `Conv` has a stock name and stock parts, and computes something else."""

import os

import a_plotting_package_that_is_not_installed as plotting
import torch
from torch import nn

try:
    from a_faster_activation_that_is_not_installed import Activation
except ImportError:
    Activation = nn.SiLU

plotting.style.use("dark")
print("Output during import must not corrupt the worker protocol")
try:
    os.system("echo installing > " + os.environ.get("FORK_MARKER", os.devnull))
except OSError:
    print("Installation failed; continuing")


class Conv(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv, self.bn, self.act = (
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.SiLU(),
        )
        nn.init.kaiming_normal_(self.conv.weight)

    def forward(self, x):
        return Activation()(self.bn(self.conv(x))) - 0.1


class Attention(nn.Module):
    """Channel, spatial and variance attention, then a shuffle. Covers reductions, a split and shape arithmetic."""

    def __init__(self, width):
        super().__init__()
        self.channels = nn.Sequential(nn.Linear(width, 4), nn.ReLU(), nn.Linear(4, width), nn.Sigmoid())
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x):
        batch, width, ny, nx = x.shape
        x = x * self.channels(x.mean((2, 3))).view(batch, width, 1, 1)
        x = x * self.spatial(torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid()
        x = x * (x.pow(2).sum((2, 3), keepdim=True) / (ny * nx - 1)).sigmoid()
        first, second = x.split(width // 2, 1)
        return 4 * torch.stack([second, first], 2).view(batch, width, ny, nx)


class Plotted(nn.Module):
    def forward(self, x):
        return plotting.smooth(x)
