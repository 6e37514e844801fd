"""The maximum differences between an export and its checkpoint. docs/parity.md derives the defaults."""

from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import msgspec

from exporter.core.manifest import Precision
from exporter.data.text import MAX_SETTINGS_BYTES, describe_hidden_characters, read_text
from exporter.errors import InputError

ROUND_TRIP_PIXELS = 0.01
"""The decode is FP32 arithmetic at any precision of the network."""


@dataclass(frozen=True, kw_only=True)
class Tolerances:
    centre_cells: float
    mean_centre_cells: float
    size_ratio: float
    score: float
    objectness_logit: float
    class_logit: float
    round_trip_px: float = ROUND_TRIP_PIXELS
    assignment_share: float
    loss_ratio: float
    lost_share: float
    extra_share: float
    mean_iou_error: float
    mean_score_error: float
    map_drop: float
    raw_ratio: float
    mask_error: float


DEFAULT_TOLERANCES: dict[Precision, Tolerances] = {
    "fp32": Tolerances(
        centre_cells=0.05,
        mean_centre_cells=0.002,
        size_ratio=0.1,
        score=0.1,
        objectness_logit=0.15,
        class_logit=0.15,
        assignment_share=0.02,
        loss_ratio=0.01,
        lost_share=0.01,
        extra_share=0.01,
        mean_iou_error=0.005,
        mean_score_error=0.002,
        map_drop=0.002,
        raw_ratio=0.03,
        mask_error=0.005,
    ),
    "fp16": Tolerances(
        centre_cells=0.2,
        mean_centre_cells=0.006,
        size_ratio=0.2,
        score=0.1,
        objectness_logit=0.3,
        class_logit=0.3,
        assignment_share=0.05,
        loss_ratio=0.015,
        lost_share=0.02,
        extra_share=0.02,
        mean_iou_error=0.01,
        mean_score_error=0.004,
        map_drop=0.003,
        raw_ratio=0.06,
        mask_error=0.01,
    ),
    "int8": Tolerances(
        centre_cells=inf,
        mean_centre_cells=0.04,
        size_ratio=inf,
        score=inf,
        objectness_logit=2.5,
        class_logit=inf,
        assignment_share=0.5,
        loss_ratio=0.15,
        lost_share=0.03,
        extra_share=0.03,
        mean_iou_error=0.08,
        mean_score_error=0.03,
        map_drop=0.005,
        raw_ratio=0.5,
        mask_error=0.1,
    ),
}


def read_overrides(path: Path) -> dict[str, float]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        content = msgspec.toml.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML ({error}){describe_hidden_characters(text.encode())}") from error
    for name, value in content.items():
        if name not in Tolerances.__dataclass_fields__:
            raise InputError(f"{path}: {name} is none of the tolerances {', '.join(Tolerances.__dataclass_fields__)}")
        if type(value) not in (int, float) or not value >= 0:
            raise InputError(f"{path}: {name} must be a number, 0 or more, not {value!r}")
    return dict(content)


def load_tolerances(precision: Precision, path: Path | None) -> Tolerances:
    return replace(DEFAULT_TOLERANCES[precision], **(read_overrides(path) if path else {}))
