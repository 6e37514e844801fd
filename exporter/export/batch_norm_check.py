"""Detecting a fork that changed a stock block's forward pass, from the statistics that its BatchNorm layers store.

Unfamiliar images move a layer's input too, but each image moves it differently. A wrong forward pass moves it for every
image, so a layer is judged by the image that fits it best.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from exporter.core.boxes import Floats, Image
from exporter.core.letterbox import round_size
from exporter.core.synthetic_images import make_synthetic_image
from exporter.data.images import read_image
from exporter.errors import InputError
from exporter.export.sampling import sample_evenly
from exporter.model.checkpoint import Checkpoint

FORK_HINT = (
    "It may come from a fork that changed what a stock block computes. If you trust that fork's code, give its "
    "directory with --trust-repo DIR"
)
_MAX_IMAGE_COUNT = 8
_MAX_DEVIATION = 1.0
"""In standard deviations: the root mean square, over channels, of the input's mean minus the stored mean."""
_MAX_POOLED_DEVIATION = 1.4
"""The same after a max pooling, whose output depends on the input size and on a few strong activations."""
_MAX_CHANNEL_DEVIATION = 5
_STEM_LAYER_COUNT, _MAX_STEM_DEVIATION = 2, 0.5
"""If no input fits the first layers, the images differ from the training data, and later layers prove nothing."""
_ONSET_DEVIATION, _ONSET_RATIO = 0.45, 2.5
"""A mismatch starts at the first layer that is above this deviation, and so many times any earlier layer's."""
_PROBE_COUNT, _MAX_SIDE = 2, 640
_EXTRA_PROBE_SIZES = (160, 256, 416)


def check_batch_norm_statistics(checkpoint: Checkpoint, paths: Sequence[Path]) -> None:
    """Raise `InputError` if a layer's input is far from its stored statistics on every sampled image and probe."""
    images, layers = _read_images(paths), _find_trained_layers(checkpoint.network)
    if not images or not layers:
        return
    deviations: dict[str, float] = {}
    limits: dict[str, float] = {}
    for tensor in _generate_inputs(checkpoint, images):
        measured, limits = _measure_deviations(checkpoint, layers, tensor)
        deviations = {name: min(value, deviations.get(name, value)) for name, value in measured.items()}
        if all(deviations[name] <= limit for name, limit in limits.items()):
            return
    names, values = list(deviations), np.array(list(deviations.values()))
    if not values[:_STEM_LAYER_COUNT].max() <= _MAX_STEM_DEVIATION:
        return
    earlier_maximum = np.maximum.accumulate(np.append(0, values[:-1]))
    is_onset = (values > _ONSET_DEVIATION) & (values > _ONSET_RATIO * earlier_maximum) & (earlier_maximum > 0)
    ratios = values / list(limits.values())
    first, worst = int(np.argmax(is_onset | (ratios > 1))), int(ratios.argmax())
    raise InputError(
        f"the checkpoint does not behave as it was trained to: from {names[first]} on, BatchNorm inputs differ from "
        f"their stored statistics on every image ({values[worst]:.2f} standard deviations at {names[worst]}, limit "
        f"{limits[names[worst]]:g}). {FORK_HINT}"
    )


def _read_images(paths: Sequence[Path]) -> list[Image]:
    """Read a sample of `paths`. Skip unreadable files, which the later comparison reports."""
    images = []
    for path in sample_evenly(paths, _MAX_IMAGE_COUNT):
        with suppress(InputError):
            images.append(read_image(path))
    return images


def _find_trained_layers(network: nn.Module) -> dict[nn.Module, str]:
    """Return the names of the BatchNorm layers whose statistics are not the initial ones."""
    return {
        layer: name
        for name, layer in network.named_modules()
        if isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None and layer.running_mean.any()
    }


def _generate_inputs(checkpoint: Checkpoint, images: list[Image]) -> Iterator[Floats]:
    """Yield the images and synthetic probes at the training size, then each at half its contrast.

    Last come probes at other sizes, since a checkpoint may not record its own.
    """
    size = round_size(min(max(checkpoint.imgsz), _MAX_SIDE), checkpoint.head.max_stride)
    for divisor in (1, 2):
        for image in chain(images, (make_synthetic_image(index, size) for index in range(_PROBE_COUNT))):
            tensor = checkpoint.preprocessing.make_tensor([image], size)
            yield tensor / divisor + tensor.mean() * (1 - 1 / divisor)
    for side in _EXTRA_PROBE_SIZES:
        size = round_size(side, checkpoint.head.max_stride)
        yield checkpoint.preprocessing.make_tensor([make_synthetic_image(0, size)], size)


def _measure_deviations(
    checkpoint: Checkpoint, layers: dict[nn.Module, str], tensor: Floats
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each layer's deviation on one input, and its limit, in execution order."""
    deviations, limits, limit = {}, {}, _MAX_DEVIATION

    def raise_limit(layer: nn.Module, inputs: object) -> None:
        nonlocal limit
        limit = _MAX_POOLED_DEVIATION

    def record_deviation(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert layer.running_mean is not None and layer.running_var is not None
        squares = (inputs[0].mean(dim=(0, 2, 3)) - layer.running_mean).square() / (layer.running_var + layer.eps)
        deviations[layers[layer]] = float(squares.clamp(max=_MAX_CHANNEL_DEVIATION**2).mean().sqrt())
        limits[layers[layer]] = limit

    hooks = [layer.register_forward_pre_hook(record_deviation) for layer in layers]
    pools = [layer for layer in checkpoint.network.modules() if isinstance(layer, nn.MaxPool2d)]
    hooks += [pool.register_forward_pre_hook(raise_limit) for pool in pools]
    try:
        with torch.inference_mode():
            checkpoint.network(torch.from_numpy(tensor).to(next(checkpoint.network.parameters()).device))
    finally:
        for hook in hooks:
            hook.remove()
    return deviations, limits
