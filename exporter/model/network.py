"""A network as a list of layers and the indices of their inputs."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from exporter.model.blocks import Conv
from exporter.model.reparameterization import ParallelConvolutions

Source = int | list[int]
"""The layer or layers whose outputs a layer takes. -1 is the input image."""


class Detect(nn.Module):
    """One convolution per level and, for segmentation, prototypes computed from the first level."""

    def __init__(self, m: nn.ModuleList, proto: nn.Module | None = None) -> None:
        super().__init__()
        self.m, self.proto = m, proto

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        logits = [conv(feature) for conv, feature in zip(self.m, features, strict=True)]
        return logits if self.proto is None else [*logits, self.proto(features[0])]


class Network(nn.Module):
    """Maps images, [batch, 3, height, width], to logits: [batch, anchors * row length, ny, nx] per level.

    Any prototypes follow those. A classifier gives only [batch, classes].
    """

    def __init__(self, layers: Sequence[nn.Module], sources: Sequence[Source]) -> None:
        super().__init__()
        self.model = nn.ModuleList(layers)
        self.sources = list(sources)
        self._last_consumer = {
            source_index: index
            for index, source in enumerate(sources)
            for source_index in (source if isinstance(source, list) else [source])
        }

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = {-1: images}
        for index, (layer, source) in enumerate(zip(self.model, self.sources, strict=True)):
            result = layer(
                [outputs[source_index] for source_index in source] if isinstance(source, list) else outputs[source]
            )
            outputs = {
                source_index: value
                for source_index, value in outputs.items()
                if self._last_consumer.get(source_index, 0) > index
            }
            outputs[index] = result
        return list(result)

    def fuse_batch_norm(self) -> "Network":
        """Return a copy for inference, with BatchNorm layers and parallel branches folded into convolutions."""
        network = copy.deepcopy(self).eval()
        for block in list(network.modules()):
            if isinstance(block, Conv) and isinstance(block.conv, nn.Conv2d) and isinstance(block.bn, nn.BatchNorm2d):
                block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), None
        for block in list(network.modules()):
            if isinstance(block, ParallelConvolutions):
                block.merge_branches()
        return network
