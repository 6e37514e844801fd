"""The part of val.json that a later run compares with: one model's matches on each image."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from exporter.data.images import read_file
from exporter.errors import InputError
from exporter.evaluation.metrics import Matches
from exporter.validation.dataset import UNKNOWN_CLASS

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Conditions:
    """What two runs must share to be compared."""

    dataset_sha256: str
    task: str
    thresholds: str


@dataclass(frozen=True)
class StoredBaseline:
    conditions: Conditions
    metric: str
    names: tuple[str, ...]
    matches: bytes
    """A NumPy archive of the concatenated fields of each image's `Matches`, with their counts."""

    def check_conditions(self, conditions: Conditions, path: Path) -> None:
        if self.conditions.dataset_sha256 != conditions.dataset_sha256:
            raise InputError(f"{path} was measured on other images or labels. Give the baseline's model instead")
        if self.conditions != conditions:
            stored, current = (f"{side.task}; {side.thresholds}" for side in (self.conditions, conditions))
            raise InputError(f"{path} has another task or other thresholds ({stored}) than this run ({current})")

    def unpack_matches(self, names: Sequence[str], path: Path) -> list[Matches]:
        """Return the matches with the class ids of `names`."""
        ids = {name: class_id for class_id, name in enumerate(names)}
        class_ids = np.arange(len(names))
        if self.names != tuple(names):
            class_ids = np.array([ids.get(name, UNKNOWN_CLASS) for name in self.names])
        try:
            arrays = np.load(io.BytesIO(self.matches))
            detection_starts, label_starts = (
                arrays[name].cumsum()[:-1] for name in ("detection_counts", "label_counts")
            )
            fields = class_ids[arrays["class_id"]], arrays["confidence"], arrays["outcome"]
            label_classes = np.split(class_ids[arrays["label_classes"]], label_starts)
            return list(map(Matches, *(np.split(values, detection_starts) for values in fields), label_classes))
        except (ValueError, LookupError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path}: its matches are damaged ({error})") from error


@dataclass(frozen=True)
class _Header:
    format_version: int


@dataclass(frozen=True)
class _File:
    baseline: StoredBaseline


def pack_matches(images: Sequence[Matches]) -> bytes:
    file, arrays = (
        io.BytesIO(),
        {name: np.concatenate([getattr(image, name) for image in images]) for name in vars(images[0])},
    )
    arrays["detection_counts"] = np.array([len(image.class_id) for image in images])
    arrays["label_counts"] = np.array([len(image.label_classes) for image in images])
    np.savez_compressed(file, **arrays)  # type: ignore[arg-type, unused-ignore]
    return file.getvalue()


def read_baseline(path: Path) -> StoredBaseline:
    data = read_file(path)
    try:
        if (version := msgspec.json.decode(data, type=_Header).format_version) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade yolo-export"
            )
        return msgspec.json.decode(data, type=_File).baseline
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a val.json of yolo-val ({error})") from error
