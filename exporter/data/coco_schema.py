"""The fields of a COCO JSON file that are used, and their decoding."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from exporter.data.text import read_text
from exporter.errors import InputError

_MAX_BYTES = 2 << 30
_PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]


@dataclass
class CocoImage:
    id: int | str
    file_name: str
    width: _PositiveFloat
    height: _PositiveFloat


@dataclass
class CocoCategory:
    id: int
    name: str


class CocoAnnotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool = 0
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    keypoints: msgspec.Raw = msgspec.Raw(b"null")
    area: msgspec.Raw = msgspec.Raw(b"null")


@dataclass
class CocoImageList:
    """The `images` alone, for a file whose annotations are not needed."""

    images: list[CocoImage]


@dataclass
class CocoFile(CocoImageList):
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation] = field(default_factory=list)


_Schema = TypeVar("_Schema", bound=CocoImageList)


def read_coco(path: Path, schema: type[_Schema]) -> _Schema:
    """Decode the fields of a COCO JSON file that `schema` declares."""
    try:
        return msgspec.json.decode(read_text(path, _MAX_BYTES), type=schema, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not COCO annotations ({error})") from error
