"""The precision of each layer of an engine, from TensorRT's engine inspector."""

import json
import re
from collections import defaultdict
from typing import Any

_TYPES = {"INT8": r"\bint8\b", "FP8": r"\bfp8\b", "FP16": r"\b(fp16|half)\b", "FP32": r"\b(fp32|float)\b"}
"""Narrowest first. TensorRT 10 has words such as "Row major linear FP16 format"; 11 and TensorRT-RTX have "Half"."""


def parse_layer_precisions(information: str) -> dict[str, tuple[str, ...]]:
    """Group layer names by the narrowest type that each reads. A fused layer is named after its sources."""
    names = defaultdict(list)
    for layer in json.loads(information).get("Layers", []):
        if isinstance(layer, str):
            names["unknown"].append(layer)
        else:
            names[_get_narrowest_type(layer.get("Inputs", [])) or "other"].append(layer.get("Name", ""))
    return {precision: tuple(layers) for precision, layers in names.items()}


def _get_narrowest_type(tensors: list[dict[str, Any]]) -> str | None:
    types = " ".join(tensor.get("Datatype") or tensor.get("Format/Datatype", "") for tensor in tensors).lower()
    return next((precision for precision, pattern in _TYPES.items() if re.search(pattern, types)), None)
