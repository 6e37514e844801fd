"""The inputs, outputs and parameters of a served model, shared by the generated repositories and the client."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from exporter.core import built_in_nms
from exporter.errors import InputError

IMAGE, THRESHOLDS = "image", "thresholds"
"""The inputs: an image file's bytes, and optionally a JSON object with some of the fields of `nms.Thresholds`."""
LABELS, IMAGE_SIZE = "det_labels", "image_size"
OUTPUTS = (*built_in_nms.OUTPUTS, LABELS, IMAGE_SIZE)
MANIFEST = "manifest"
"""The parameter that holds the manifest. The other parameters are the fields of `Limits` and `Nms`."""
IMAGE_REJECTED_PREFIX = "image refused"
"""The prefix of an error message that is caused by the image alone."""

T = TypeVar("T")


@dataclass(frozen=True)
class Limits:
    """Size limits for one image. A file of a few kilobytes can decode to gigabytes."""

    max_bytes: int = 48 * 2**20
    max_pixels: int = 64_000_000

    def find_size_violation(self, byte_count: int) -> str | None:
        return (
            f"it has {byte_count:,} bytes, and max_bytes is {self.max_bytes:,}" if byte_count > self.max_bytes else None
        )


def to_parameters(*settings: Any) -> dict[str, str]:
    """Convert the fields of `settings` to Triton parameters, which are strings."""
    values = {name: value for group in settings for name, value in vars(group).items()}
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in values.items()}


def get_parameters(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the parameters of a model config in its JSON form."""
    return {name: value.get("string_value", "") for name, value in config.get("parameters", {}).items()}


def from_parameters(parameters: Mapping[str, str], settings_type: type[T]) -> T:
    try:
        return msgspec.convert(parameters, settings_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"a parameter in the model's config.pbtxt is not valid: {error}") from error
