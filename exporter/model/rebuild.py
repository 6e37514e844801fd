"""Build PyTorch modules from the records of a pickled module tree."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from exporter.model.limits import MAX_LAYERS, MAX_SETTINGS, MAX_WEIGHTS, LimitExceededError
from exporter.model.network import Source
from exporter.model.unpickler import PickledObject

BlockTable = Mapping[str, type[nn.Module]]
"""A family's module types by pickled class name. See `Family.get_blocks`."""
_LayerBuilder = Callable[[Mapping[str, Any]], nn.Module]


class UnsupportedModelError(Exception):
    """The file is readable, but does not contain a supported model."""


class ModifiedModelError(UnsupportedModelError):
    """A fork modified the model, so running it requires that fork's code."""


def _build_convolution(state: Mapping[str, Any]) -> nn.Module:
    """Take the channel counts from the weights, because pruning leaves the stored counts stale."""
    weights, groups = state["_parameters"], state["groups"]
    channel_count, channels_per_group, *kernel = weights["weight"].shape
    padding, padding_mode = state["padding"], state.get("padding_mode", "zeros")
    if padding_mode != "zeros" or isinstance(padding, str):
        raise ModifiedModelError(
            f"a convolution has padding={padding!r:.40} and padding_mode={padding_mode!r:.40}; "
            "only numeric padding with zeros is supported"
        )
    options = {name: state[name] for name in ("stride", "padding", "dilation", "groups")}
    options |= {"kernel_size": tuple(kernel), "bias": weights["bias"] is not None}
    if state["transposed"]:
        return nn.ConvTranspose2d(
            channel_count, channels_per_group * groups, output_padding=state["output_padding"], **options
        )
    return nn.Conv2d(channels_per_group * groups, channel_count, **options)


def _build_batch_norm(state: Mapping[str, Any]) -> nn.Module:
    return nn.BatchNorm2d(len(state["_buffers"]["running_mean"]), state["eps"], state["momentum"])


def _build_linear(state: Mapping[str, Any]) -> nn.Module:
    out_features, in_features = state["_parameters"]["weight"].shape
    return nn.Linear(in_features, out_features, bias=state["_parameters"]["bias"] is not None)


def _build_attention(state: Mapping[str, Any]) -> nn.Module:
    if state.get("batch_first") or state["add_zero_attn"]:
        raise ModifiedModelError(
            f"an attention layer has batch_first={bool(state.get('batch_first'))} and "
            f"add_zero_attn={bool(state['add_zero_attn'])}; both must be False"
        )
    return nn.MultiheadAttention(state["embed_dim"], state["num_heads"])


def _build_upsample(state: Mapping[str, Any]) -> nn.Module:
    if state["scale_factor"] is None or state["mode"] not in ("nearest", "bilinear"):
        raise ModifiedModelError(
            f"an Upsample layer has mode={state.get('mode')!r:.40} and scale_factor={state['scale_factor']!r:.40}; "
            "expected nearest or bilinear with a scale_factor"
        )
    return nn.Upsample(None, state["scale_factor"], state["mode"], state["align_corners"])


def _build_global_pool(state: Mapping[str, Any]) -> nn.Module:
    if state["output_size"] not in (1, (1, 1)):
        raise ModifiedModelError(f"an adaptive pool has output_size={state['output_size']!r:.40}; expected 1")
    return nn.AdaptiveAvgPool2d(1)


def _make_builder(layer_type: Callable[..., nn.Module], *setting_names: str) -> _LayerBuilder:
    return lambda state: layer_type(**{name: state[name] for name in setting_names})


_TORCH = "torch.nn.modules."
_SEQUENTIAL, _MODULE_LIST = _TORCH + "container.Sequential", _TORCH + "container.ModuleList"
_LAYER_BUILDERS: dict[str, _LayerBuilder] = {
    _TORCH + "conv.Conv2d": _build_convolution,
    _TORCH + "conv.ConvTranspose2d": _build_convolution,
    _TORCH + "batchnorm.BatchNorm2d": _build_batch_norm,
    _TORCH + "batchnorm.SyncBatchNorm": _build_batch_norm,
    _TORCH + "linear.Linear": _build_linear,
    _TORCH + "linear._LinearWithBias": _build_linear,
    _TORCH + "linear.NonDynamicallyQuantizableLinear": _build_linear,
    _TORCH + "linear.Identity": _make_builder(nn.Identity),
    _TORCH + "activation.MultiheadAttention": _build_attention,
    _TORCH + "activation.SiLU": _make_builder(nn.SiLU),
    _TORCH + "activation.ReLU": _make_builder(nn.ReLU),
    _TORCH + "activation.ReLU6": _make_builder(nn.ReLU6),
    _TORCH + "activation.LeakyReLU": _make_builder(nn.LeakyReLU, "negative_slope"),
    _TORCH + "activation.Hardswish": _make_builder(nn.Hardswish),
    _TORCH + "activation.Mish": _make_builder(nn.Mish),
    _TORCH + "activation.Hardsigmoid": _make_builder(nn.Hardsigmoid),
    _TORCH + "activation.Sigmoid": _make_builder(nn.Sigmoid),
    _TORCH + "activation.Tanh": _make_builder(nn.Tanh),
    _TORCH + "activation.ELU": _make_builder(nn.ELU, "alpha"),
    _TORCH + "activation.SELU": _make_builder(nn.SELU),
    _TORCH + "activation.GELU": lambda state: nn.GELU(state.get("approximate", "none")),
    _TORCH + "activation.PReLU": lambda state: nn.PReLU(len(state["_parameters"]["weight"])),
    _TORCH + "pooling.MaxPool2d": _make_builder(
        nn.MaxPool2d, "kernel_size", "stride", "padding", "dilation", "ceil_mode"
    ),
    _TORCH + "pooling.AdaptiveAvgPool2d": _build_global_pool,
    _TORCH + "dropout.Dropout": _make_builder(nn.Dropout, "p"),
    _TORCH + "padding.ZeroPad2d": _make_builder(nn.ZeroPad2d, "padding"),
    _TORCH + "upsampling.Upsample": _build_upsample,
}
TORCH_CLASSES = frozenset({*_LAYER_BUILDERS, _SEQUENTIAL, _MODULE_LIST})
"""The qualified names of the torch classes that `rebuild_module` supports for every family."""


def get_class_name(module_type: type[nn.Module]) -> str:
    """Return the qualified name that a pickle stores for `module_type`."""
    return f"{module_type.__module__}.{module_type.__qualname__}"


def rebuild_module(record: PickledObject, path: str, blocks: BlockTable) -> nn.Module:
    """Build the module for `record` with FP32 weights, from torch's layers and `blocks`. `path` names it in errors."""
    block_type = blocks.get(record.kind)
    class_name = get_class_name(block_type) if block_type else record.kind
    if class_name in _LAYER_BUILDERS:
        with torch.device("meta"):
            layer = _LAYER_BUILDERS[class_name](record.state)
        _load_weights(layer, record, path)
        return layer
    children = {name: rebuild_module(child, f"{path}.{name}", blocks) for name, child in get_children(record).items()}
    if class_name == _SEQUENTIAL:
        return nn.Sequential(*children.values())
    if class_name == _MODULE_LIST:
        return nn.ModuleList(children.values())
    if block_type is None:
        raise UnsupportedModelError(f"{path} is a {record.kind}, which cannot be a layer")
    parameters = inspect.signature(block_type).parameters
    check_module_unmodified(record, path, set(parameters))
    arguments = {name: record.state[name] for name in parameters if name in record.state} | children
    for name in parameters:
        if record.state["_parameters"].get(name) is not None:
            arguments[name] = nn.Parameter(read_tensor(record, name, path))
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    if missing := [name for name in required if name not in arguments]:
        raise ModifiedModelError(f"{path} is not the stock {record.kind}: it lacks {', '.join(missing)}")
    return block_type(**arguments)


def resolve_sources(layers: Sequence[PickledObject]) -> list[Source]:
    """Return each layer's `f`, with negative values, which are relative to the layer, as absolute indices."""

    def resolve_index(source: int, index: int) -> int:
        return index + source if source < 0 else source

    return [
        resolve_index(stored, index) if isinstance(stored, int) else [resolve_index(item, index) for item in stored]
        for index, stored in enumerate(layer.state["f"] for layer in layers)
    ]


def check_size(*records: PickledObject) -> None:
    """Raise `LimitExceededError` if the layers exceed the limits. Call this before building any of them.

    A small file can reference one tensor many times, or have settings that produce very large feature maps.
    """
    pending, layer_count, weight_count = list(records), 0, 0
    while pending:
        record = pending.pop()
        pending += get_children(record).values()
        tensors = [*record.state["_parameters"].values(), *record.state["_buffers"].values()]
        layer_count += 1
        weight_count += sum(np.size(tensor) for tensor in tensors)
        if layer_count > MAX_LAYERS or weight_count > MAX_WEIGHTS:
            raise LimitExceededError(f"it has more than {MAX_LAYERS:,} layers or {MAX_WEIGHTS:,} weights")
        for name, limit in MAX_SETTINGS.items():
            value = record.state.get(name)
            if not isinstance(value, str | None) and np.max(value, initial=0) > limit:
                raise LimitExceededError(f"a layer's {name} is more than {limit}: got {value!s:.40}")


def get_children(record: PickledObject) -> dict[str, PickledObject]:
    return {name: child for name, child in record.state["_modules"].items() if child is not None}


def check_module_unmodified(record: PickledObject, path: str, expected: set[str]) -> None:
    """Raise `ModifiedModelError` if `record` has a child or parameter that is not in `expected`.

    A fork may extend a class without renaming it. Ignoring the additions would give wrong results.
    """
    weights = {name for name, values in record.state["_parameters"].items() if values is not None}
    if extra := {*get_children(record), *weights} - expected:
        raise ModifiedModelError(f"{path} is not the stock {record.kind}: it also has {', '.join(sorted(extra))}")


def _load_weights(layer: nn.Module, record: PickledObject, path: str) -> None:
    weights = {}
    for name, expected in layer.state_dict().items():
        *child_names, tensor_name = name.split(".")
        owner = record
        for child_name in child_names:
            owner = get_children(owner)[child_name]
        weights[name] = read_tensor(owner, tensor_name, ".".join([path, *child_names]), expected.dtype)
    layer.load_state_dict(weights, assign=True)


def read_tensor(owner: PickledObject, name: str, path: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    values = np.array({**owner.state["_buffers"], **owner.state["_parameters"]}[name])
    tensor = torch.from_numpy(values).to(dtype, memory_format=torch.contiguous_format)
    if not np.isfinite(tensor.numpy()).all():
        raise UnsupportedModelError(f"{path}.{name} holds NaN or infinity, so training diverged or the file is damaged")
    return tensor
