"""YOLOv5's stock detectors, untrained."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from exporter.families.yolov5.head import OBJECTNESS, Yolov5Head
from exporter.model import blocks
from exporter.model.network import Detect, Network, Source

_ANCHORS = {
    3: ((10, 13, 16, 30, 33, 23), (30, 61, 62, 45, 59, 119), (116, 90, 156, 198, 373, 326)),
    4: (
        (19, 27, 44, 40, 38, 94),
        (96, 68, 86, 152, 180, 137),
        (140, 301, 303, 264, 238, 542),
        (436, 615, 739, 380, 925, 792),
    ),
}
_STAGES = {3: ((128, 3), (256, 6), (512, 9), (1024, 3)), 4: ((128, 3), (256, 6), (512, 9), (768, 3), (1024, 3))}
"""The backbone's widths and repeats before scaling, by the number of levels."""
_SCALES = {"n": (0.33, 0.25), "s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1, 1), "x": (1.33, 1.25)}


@dataclass(frozen=True)
class Architecture:
    depth: float
    width: float
    level_count: int = 3

    def create_head(self, num_classes: int) -> Yolov5Head:
        anchors = tuple(
            tuple(zip(map(float, row[::2]), map(float, row[1::2]), strict=True)) for row in _ANCHORS[self.level_count]
        )
        return Yolov5Head(tuple(8 << level for level in range(self.level_count)), anchors, num_classes)

    def create_network(self, head: Yolov5Head) -> Network:
        layers: list[nn.Module] = []
        sources: list[Source] = []

        def append_layer(layer: nn.Module, skip_index: int | None = None) -> int:
            """Append a layer that reads the previous one, concatenated with layer `skip_index` if given."""
            if skip_index is not None:
                sources.append([len(layers) - 1, skip_index])
                layers.append(blocks.Concat(1))
            sources.append(len(layers) - 1)
            layers.append(layer)
            return len(layers) - 1

        channels, stages = self._scale_width(64), []
        append_layer(_create_conv(3, channels, 6, 2, padding=2))
        for width, repeats in _STAGES[self.level_count]:
            append_layer(_create_conv(channels, self._scale_width(width), 3, 2))
            channels = self._scale_width(width)
            stages.append((append_layer(self._create_c3(channels, channels, repeats, shortcut=True)), channels))
        append_layer(
            blocks.SPPF(
                _create_conv(channels, channels // 2), nn.MaxPool2d(5, 1, 2), _create_conv(channels * 2, channels)
            )
        )

        laterals = []
        for stage_index, fine_channels in reversed(stages[1:-1]):
            laterals.append((append_layer(_create_conv(channels, fine_channels)), channels))
            append_layer(nn.Upsample(scale_factor=2, mode="nearest"))
            append_layer(self._create_c3(2 * fine_channels, fine_channels, 3, shortcut=False), skip_index=stage_index)
            channels = fine_channels
        level_channels = {len(layers) - 1: channels}
        for lateral_index, coarse_channels in reversed(laterals):
            append_layer(_create_conv(channels, channels, 3, 2))
            level_channels[
                append_layer(
                    self._create_c3(2 * channels, coarse_channels, 3, shortcut=False), skip_index=lateral_index
                )
            ] = coarse_channels
            channels = coarse_channels
        return Network(
            [*layers, create_detect_layer(list(level_channels.values()), head)], [*sources, list(level_channels)]
        )

    def _scale_width(self, width: int) -> int:
        return math.ceil(width * self.width / 8) * 8

    def _create_c3(self, in_channels: int, out_channels: int, repeats: int, *, shortcut: bool) -> blocks.C3:
        hidden_channels, count = out_channels // 2, max(1, round(repeats * self.depth))
        bottlenecks = (
            blocks.Bottleneck(
                _create_conv(hidden_channels, hidden_channels),
                _create_conv(hidden_channels, hidden_channels, 3),
                shortcut,
            )
            for _ in range(count)
        )
        return blocks.C3(
            _create_conv(in_channels, hidden_channels),
            nn.Sequential(*bottlenecks),
            _create_conv(in_channels, hidden_channels),
            _create_conv(out_channels, out_channels),
        )


ARCHITECTURES = {
    f"yolov5{scale_name}{suffix}": Architecture(depth, width, levels)
    for suffix, levels in (("", 3), ("6", 4))
    for scale_name, (depth, width) in _SCALES.items()
}


def create_detect_layer(channels: list[int], head: Yolov5Head) -> Detect:
    """Create a head whose biases encode a prior of 8 objects per 640 px image, with uniform classes."""
    convs = [nn.Conv2d(count, head.num_anchors * head.row_length, 1) for count in channels]
    with torch.no_grad():
        for conv, stride in zip(convs, head.strides, strict=True):
            bias = conv.get_parameter("bias").view(head.num_anchors, head.row_length)
            bias[:, OBJECTNESS] += math.log(8 / (640 / stride) ** 2)
            bias[:, OBJECTNESS + 1 :] += math.log(0.6 / max(head.num_classes - 1, 1e-5))
    return Detect(nn.ModuleList(convs))


def _create_conv(
    in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1, padding: int | None = None
) -> blocks.Conv:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2 if padding is None else padding, bias=False)
    return blocks.Conv(conv, nn.SiLU(), nn.BatchNorm2d(out_channels, eps=0.001, momentum=0.03))
