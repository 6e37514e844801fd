"""The format of a dataset's label rows, from its data.yaml and from the model's task."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from exporter.core.boxes import Floats
from exporter.core.keypoints import get_default_sigmas
from exporter.data.labels import LabelFormat
from exporter.errors import InputError


def resolve_label_format(
    config: dict[str, Any], data: Path, model_keypoint_shape: tuple[int, int] | None, needs_quadrilaterals: bool
) -> LabelFormat | None:
    """Return None if neither `config`, the content of `data`, nor the model says whether rows have keypoints."""
    declared_shape = _parse_keypoint_shape(config, data)
    if model_keypoint_shape:
        keypoint_count = model_keypoint_shape[0]
        if "kpt_shape" in config and (declared_shape or (0,))[0] != keypoint_count:
            raise InputError(
                f"{data}: `kpt_shape:` is {list(declared_shape or ())}, and the model's is {list(model_keypoint_shape)}"
            )
        return LabelFormat(declared_shape or model_keypoint_shape, _parse_sigmas(config, data, keypoint_count))
    if needs_quadrilaterals:
        return LabelFormat(needs_quadrilaterals=True)
    return None if config.get("kpt_shape") is None else LabelFormat(declared_shape)


def _parse_keypoint_shape(config: dict[str, Any], data: Path) -> tuple[int, int] | None:
    match config.get("kpt_shape"):
        case None | []:
            return None
        case [str(count), "2" | "3" as dimension] if count.isdecimal() and len(count) <= 6:
            return int(count), int(dimension)
    raise InputError(f"{data}: `kpt_shape:` must be [keypoints, 2 or 3], such as [5, 2], or [] for no keypoints")


def _parse_sigmas(config: dict[str, Any], data: Path, keypoint_count: int) -> Floats:
    if config.get("kpt_oks_sigmas") is None:
        return get_default_sigmas(keypoint_count)
    sigma_type = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    list_type = Annotated[list[sigma_type], msgspec.Meta(min_length=keypoint_count, max_length=keypoint_count)]  # type: ignore[valid-type, unused-ignore]
    try:
        return np.array(msgspec.convert(config["kpt_oks_sigmas"], list_type, strict=False), np.float32)
    except msgspec.ValidationError as error:
        raise InputError(f"{data}: `kpt_oks_sigmas:` must be {keypoint_count} numbers above 0 ({error})") from None
