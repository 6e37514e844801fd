"""A small fork's model. Every variant of its head is named Detect."""

import torch
from models.common import Attention, Conv
from torch import nn


class Detect(nn.Module):
    def __init__(self, widths, landmarks=0, implicit=False):
        super().__init__()
        self.nc, self.landmarks, self.stride = 2, landmarks, (8, 16)
        self.anchors = torch.tensor([[[9.0, 14], [20, 11]], [[40, 30], [25, 70]]])
        self.m = nn.ModuleList(nn.Conv2d(width, 2 * (7 + 2 * landmarks), 1) for width in widths)
        self.gain = 1.5 if implicit else None

    def forward(self, features):
        rows, levels = [], []
        for conv, x, anchors, stride in zip(self.m, features, self.anchors, self.stride, strict=True):
            x = conv(x) * self.gain if self.gain else conv(x)
            batch, _, ny, nx = x.shape
            x = x.view(batch, 2, -1, ny, nx).permute(0, 1, 3, 4, 2)
            cell = torch.stack(torch.meshgrid(torch.arange(nx), torch.arange(ny), indexing="xy"), 2)
            anchors, y = anchors.view(2, 1, 1, 2), x.sigmoid()
            points = [x[..., 5 + 2 * n : 7 + 2 * n] * anchors + cell * stride for n in range(self.landmarks)]
            box = [(2 * y[..., :2] - 0.5 + cell) * stride, (2 * y[..., 2:4]) ** 2 * anchors]
            rows.append(torch.cat([*box, y[..., 4:5], *points, y[..., -2:]], 4).flatten(1, 3))
            levels.append(x)
        return torch.cat(rows, 1), levels


class Model(nn.Module):
    def __init__(self, **head):
        super().__init__()
        stem = nn.Sequential(Conv(3, 8, 2), Conv(8, 8, 2), Conv(8, 16, 2))
        self.model = nn.Sequential(stem, Attention(16), Conv(16, 24, 2), Detect((16, 24), **head))
        self.names = ["plate", "face"]

    def forward(self, x):
        fine = self.model[1](self.model[0](x))
        return self.model[3]([fine, self.model[2](fine)])
