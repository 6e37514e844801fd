"""The native checkpoint format, which contains only plain values and tensors. See docs/formats.md."""

import io
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import msgspec
import torch
from torch import nn

from exporter.core.hyperparameters import LossSettings
from exporter.core.input_spec import LETTERBOX
from exporter.core.registry import DEFAULT_FAMILY, FAMILIES
from exporter.model.network import Network
from exporter.model.rebuild import TORCH_CLASSES, UnsupportedModelError, check_size, get_class_name, rebuild_module
from exporter.model.trained import Checkpoint
from exporter.model.unpickler import PickledObject

FORMAT, FORMAT_VERSION = "yolo-export checkpoint", 2
_TORCH_KINDS = {f"torch.{class_name.rpartition('.')[2]}": class_name for class_name in TORCH_CLASSES}
_FP16_MAX = torch.finfo(torch.float16).max


def serialize_checkpoint(checkpoint: Checkpoint, training: Mapping[str, Any] | None = None) -> bytes:
    """Serialize in the current format. Kernels are rounded to FP16 unless `training`, the resume state, is given."""
    if checkpoint.preprocessing != LETTERBOX:
        raise ValueError(f"the checkpoint format cannot store preprocessing={checkpoint.preprocessing}")
    family_name = checkpoint.head.family_name
    blocks = checkpoint.head.family.get_blocks()
    kinds_by_class = {
        get_class_name(blocks[class_name]) if class_name in blocks else class_name: kind
        for kind, class_name in _get_classes_by_kind(family_name).items()
    }

    def convert_for_storage(tensor: torch.Tensor) -> torch.Tensor:
        use_fp16 = training is None and tensor.ndim > 1 and tensor.abs().max() < _FP16_MAX
        return tensor.to("cpu", torch.float16 if use_fp16 else tensor.dtype, memory_format=torch.contiguous_format)

    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "family": family_name,
        "layers": [_describe_module(layer, kinds_by_class) for layer in checkpoint.network.model],
        "sources": checkpoint.network.sources,
        "weights": {name: convert_for_storage(tensor) for name, tensor in checkpoint.network.state_dict().items()},
        "head": msgspec.to_builtins(checkpoint.head),
        "names": checkpoint.names,
        "imgsz": checkpoint.imgsz,
        "loss": asdict(checkpoint.loss),
        "training": training,
    }
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


def is_native_checkpoint(content: object) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), str) and content["format"] == FORMAT


def migrate_checkpoint(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the `content` of a native checkpoint in the current format, without modifying it.

    Format 1 has no `family`, has unqualified kinds, and stores only the head's child `m` as its last layer. All other
    entries, including `training`, are the same in format 2. Raises `UnsupportedModelError` for any other version.
    """
    version = content["format_version"]
    if version == FORMAT_VERSION:
        return content
    if version != 1:
        raise UnsupportedModelError(
            f"format_version is {version!r:.40}, and this release reads 1 to {FORMAT_VERSION}. Upgrade yolo-export"
        )

    def qualify_kinds(layer: Mapping[str, Any]) -> dict[str, Any]:
        namespace = "torch" if f"torch.{layer['kind']}" in _TORCH_KINDS else DEFAULT_FAMILY
        children = {name: qualify_kinds(child) for name, child in layer["children"].items()}
        return {**layer, "kind": f"{namespace}.{layer['kind']}", "children": children}

    *body, head_convs = content["layers"]
    head = {"kind": "Detect", "settings": {"proto": None}, "children": {"m": head_convs}}
    layers = [qualify_kinds(layer) for layer in (*body, head)]
    return {**content, "format_version": FORMAT_VERSION, "family": DEFAULT_FAMILY, "layers": layers}


def load_native_checkpoint(content: Any, sha256: str) -> Checkpoint:
    """Build the model from the unpickled `content` of a native checkpoint in any supported format."""
    content = migrate_checkpoint(content)
    family_name = content["family"]
    if family_name not in FAMILIES.references:
        raise UnsupportedModelError(
            f"it has family={family_name!r:.40}, which this release does not support. Upgrade yolo-export"
        )
    family, classes_by_kind = FAMILIES[family_name], _get_classes_by_kind(family_name)
    weights: dict[str, dict[str, Any]] = {}
    for name, array in content["weights"].items():
        module_path, _, tensor_name = name.rpartition(".")
        weights.setdefault(module_path, {})[tensor_name] = array

    def make_record(layer: Mapping[str, Any], path: str) -> PickledObject:
        """Convert `layer` to the record of a pickled module, which is what `rebuild_module` takes."""
        if layer["kind"] not in classes_by_kind:
            raise UnsupportedModelError(
                f"{path} has kind={layer['kind']!r:.80}, which is not a block of torch or of the {family_name} family "
                "in this release"
            )
        record, tensors = PickledObject(), weights.get(path, {})
        record.kind = classes_by_kind[layer["kind"]]
        record.state = {
            **layer["settings"],
            "_modules": {name: make_record(child, f"{path}.{name}") for name, child in layer["children"].items()},
            "_buffers": tensors,
            "_parameters": {"bias": None, **tensors} if tensors else {},
        }
        return record

    records = [make_record(layer, f"model.{index}") for index, layer in enumerate(content["layers"])]
    check_size(*records)
    layers = [rebuild_module(record, f"model.{index}", family.get_blocks()) for index, record in enumerate(records)]
    return Checkpoint(
        Network(layers, content["sources"]).eval(),
        msgspec.convert(content["head"], family.head_type),
        msgspec.convert(content["names"], tuple[str, ...]),
        msgspec.convert(content["imgsz"], tuple[int, int]),
        "ema",
        sha256,
        msgspec.convert(content["loss"], LossSettings),
    )


def _get_classes_by_kind(family_name: str) -> dict[str, str]:
    """Map each `kind` that a checkpoint of the family may contain to a pickled class name for that module type."""
    return _TORCH_KINDS | {
        f"{family_name}.{block_type.__name__}": class_name
        for class_name, block_type in FAMILIES[family_name].get_blocks().items()
        if get_class_name(block_type) not in TORCH_CLASSES
    }


def _describe_module(module: nn.Module, kinds_by_class: Mapping[str, str]) -> dict[str, Any]:
    class_name = get_class_name(type(module))
    if class_name not in kinds_by_class:
        raise ValueError(f"cannot serialize {class_name}: it is not a supported torch layer or a block of the family")
    settings = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training" and isinstance(value, int | float | str | tuple | None)
    }
    children = {name: _describe_module(child, kinds_by_class) for name, child in module.named_children()}
    return {"kind": kinds_by_class[class_name], "settings": settings, "children": children}
