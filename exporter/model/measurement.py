"""Measuring a rebuilt network's strides and output shapes, since the values that a checkpoint stores may be stale."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from exporter.core.shape_limits import MAX_IMAGE_OUTPUT_VALUES
from exporter.model.limits import LimitExceededError
from exporter.model.network import Network
from exporter.model.rebuild import ModifiedModelError, UnsupportedModelError

PROBE_SIZE = 256
_MAX_FEATURE_MAP_VALUES = 1 << 24


def measure_network(network: Network, logit_convs: Iterable[Any] = ()) -> tuple[int, list[torch.Size]]:
    """Run a blank image, and return the deepest stride and the output shapes."""
    heights = []

    def record_height(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            heights.append(output.shape[2])

    def check_feature_map(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.numel() > _MAX_FEATURE_MAP_VALUES:
            raise LimitExceededError(f"a layer outputs {output.numel():,} values for a {PROBE_SIZE} px image")

    def check_logits(conv: Any, inputs: tuple[torch.Tensor]) -> None:
        """Apply the output limit, not the feature map limit, because logits grow with the class count."""
        if (value_count := conv.out_channels * inputs[0][0, 0].numel()) > MAX_IMAGE_OUTPUT_VALUES:
            raise LimitExceededError(f"the head outputs {value_count:,} values for a {PROBE_SIZE} px image")

    head_convs = [conv for conv in logit_convs if conv.padding == (0, 0)]
    unchecked_layers = {*head_convs, *(layer for layer in network.modules() if isinstance(layer, nn.Sequential))}
    hooks = [layer.register_forward_hook(record_height) for layer in network.model]
    hooks += [
        layer.register_forward_hook(check_feature_map) for layer in network.modules() if layer not in unchecked_layers
    ]
    hooks += [conv.register_forward_pre_hook(check_logits) for conv in head_convs]
    try:
        with torch.inference_mode():
            shapes = [level.shape for level in network(torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE))]
    except RuntimeError as error:
        raise ModifiedModelError(
            f"its layers do not fit together as the stock ones on an RGB image: {error}"
        ) from error
    for hook in hooks:
        hook.remove()
    return PROBE_SIZE // min(heights), shapes


def compute_strides(level_shapes: Iterable[torch.Size], stored_strides: Any) -> tuple[int, ...]:
    """Return the stride of each output of `measure_network`. `stored_strides`, an array or None, must agree."""
    strides = tuple(PROBE_SIZE // shape[2] for shape in level_shapes)
    if stored_strides is not None and strides != tuple(stored_strides.tolist()):
        raise UnsupportedModelError(
            f"the head stores strides {stored_strides.tolist()}, but the layers give {list(strides)}"
        )
    return strides
