"""The module type that implements each class of YOLOv5 and YOLOv7, by the qualified name in its pickles."""

from torch import nn

from exporter.families.yolov5 import yolov7
from exporter.model import activations, blocks
from exporter.model.network import Detect
from exporter.model.rebuild import BlockTable

BODY_BLOCKS: BlockTable = {
    "models.common.Bottleneck": blocks.Bottleneck,
    "models.common.BottleneckCSP": blocks.BottleneckCSP,
    "models.common.C3": blocks.C3,
    "models.common.C3Ghost": blocks.C3,
    "models.common.C3SPP": blocks.C3,
    "models.common.C3TR": blocks.C3,
    "models.common.C3x": blocks.C3,
    "models.common.Classify": blocks.Classify,
    "models.common.Concat": blocks.Concat,
    "models.common.Contract": blocks.Contract,
    "models.common.Conv": blocks.Conv,
    "models.common.CrossConv": blocks.Bottleneck,
    "models.common.DWConv": blocks.Conv,
    "models.common.DWConvTranspose2d": nn.ConvTranspose2d,
    "models.common.Expand": blocks.Expand,
    "models.common.Focus": blocks.Focus,
    "models.common.GhostBottleneck": blocks.GhostBottleneck,
    "models.common.GhostConv": blocks.GhostConv,
    "models.common.Proto": blocks.Proto,
    "models.common.SPP": blocks.SPP,
    "models.common.SPPF": blocks.SPPF,
    "models.common.TransformerBlock": blocks.TransformerBlock,
    "models.common.TransformerLayer": blocks.TransformerLayer,
    "models.experimental.CrossConv": blocks.Bottleneck,
    "models.experimental.GhostBottleneck": blocks.GhostBottleneck,
    "models.experimental.GhostConv": blocks.GhostConv,
    "models.experimental.MixConv2d": blocks.MixConv2d,
    "utils.activations.AconC": activations.AconC,
    "utils.activations.FReLU": activations.FReLU,
    "utils.activations.Hardswish": nn.Hardswish,
    "utils.activations.MemoryEfficientMish": nn.Mish,
    "utils.activations.MetaAconC": activations.MetaAconC,
    "utils.activations.Mish": nn.Mish,
    "utils.activations.SiLU": nn.SiLU,
    **yolov7.BLOCKS,
}
"""Excludes the detection heads, which are valid only as the last layer."""
BLOCKS: BlockTable = {**BODY_BLOCKS, "models.yolo.Detect": Detect, "models.yolo.Segment": Detect}
