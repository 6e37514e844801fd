"""Adapt a network that was trained on other than 3 channels to the RGB input that everything else uses.

Channel conversion is linear and has no bias, so it folds exactly into the first convolution, zero padding included.
"""

import numpy as np
import torch
from torch import nn

from exporter.core.input_spec import GRAYSCALE_NOTE, LUMA_WEIGHTS, InputSpec
from exporter.model.blocks import Conv, Focus
from exporter.model.network import Network
from exporter.model.rebuild import UnsupportedModelError


def adapt_to_rgb(network: Network) -> list[str]:
    """Modify the first convolution in place, and return a note if it was modified.

    Raises `UnsupportedModelError` if the network depends on a channel that an RGB image does not have.
    """
    layer, phase_count = network.model[0], 1
    if isinstance(layer, Focus):
        layer, phase_count = layer.conv, len(Focus.PHASES)
    conv = layer.conv if isinstance(layer, Conv) else layer
    has_other_consumers = any(-1 in np.ravel(source) for source in network.sources[1:])
    if not isinstance(conv, nn.Conv2d) or conv.groups != 1 or conv.in_channels % phase_count or has_other_consumers:
        return []
    channel_count = conv.in_channels // phase_count
    if channel_count == 3:
        return []
    weights = torch.unflatten(conv.weight.detach(), 1, (phase_count, channel_count))
    if channel_count == 1:
        weights, note = weights * torch.tensor(LUMA_WEIGHTS).reshape(3, 1, 1), GRAYSCALE_NOTE
    elif channel_count > 3 and not weights[:, :, 3:].any():
        weights = weights[:, :, :3]
        note = (
            f"The checkpoint takes {channel_count} input channels, and its weights for all but the first 3 are zero. "
            "The model takes those 3 as RGB"
        )
    else:
        raise UnsupportedModelError(
            f"its first convolution uses {channel_count} input channels, and images are read as RGB or grayscale. "
            "The checkpoint does not record what its channels hold (alpha, infrared, depth), and a substitute "
            "would give wrong detections. Train on 1 or 3 channels"
        )
    conv.weight, conv.in_channels = nn.Parameter(weights.flatten(1, 2).contiguous()), 3 * phase_count
    return [note]


def check_channel_normalization(input_spec: InputSpec, notes: list[str]) -> None:
    """Raise `UnsupportedModelError` if `adapt_to_rgb`, which returned `notes`, mixed channels that differ in scale."""
    if notes and len(set(zip(input_spec.mean, input_spec.deviation, strict=True))) > 1:
        raise UnsupportedModelError(
            "this classifier does not take 3 channels, and does not record how to normalize its own"
        )
