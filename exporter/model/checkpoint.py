"""Load a native checkpoint or a pickled module tree without executing any code that it names."""

import hashlib
import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from exporter.core.registry import FAMILIES
from exporter.errors import InputError
from exporter.model.legacy_format import is_legacy_format, read_legacy_format
from exporter.model.limits import MAX_BYTES, LimitExceededError
from exporter.model.native_format import is_native_checkpoint, load_native_checkpoint
from exporter.model.rebuild import TORCH_CLASSES, ModifiedModelError, UnsupportedModelError
from exporter.model.trained import Checkpoint
from exporter.model.unpickler import DisallowedClassError, read_pickle

__all__ = ["Checkpoint", "load_checkpoint", "read_archive"]

_TRUST_REPO_HINT = (
    "If it comes from a fork whose code you trust, give yolo-export and yolo-parity that fork's directory with "
    "--trust-repo DIR, and run the exported file"
)


def load_checkpoint(path: str | os.PathLike[str], *, ema: bool = True) -> Checkpoint:
    """Load a checkpoint, or raise `InputError` with the reason that it cannot be used.

    `ema=False` selects the raw weights of a pickled checkpoint that also has EMA weights.
    """
    archive, sha256 = read_archive(Path(path))
    with _convert_errors(path):
        classes = TORCH_CLASSES.union(
            *({*family.get_checkpoint_classes(), *family.get_blocks()} for family in FAMILIES)
        )
        if isinstance(archive, bytes):
            try:
                content = read_legacy_format(archive, classes)
            except EOFError:
                raise UnsupportedModelError(_describe_invalid_format(archive)) from None
        else:
            entry = next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
            content = read_pickle(archive, entry, classes)
        if is_native_checkpoint(content):
            return load_native_checkpoint(content, sha256)
        for family in FAMILIES:
            if checkpoint := family.load_checkpoint(content, sha256, ema):
                return checkpoint
        raise UnsupportedModelError(
            f"it holds no model of a supported family ({', '.join(FAMILIES.references)}). A bare state_dict does not "
            "record how its layers connect. Use the best.pt or last.pt that training saved"
        )


def read_archive(path: Path) -> tuple[zipfile.ZipFile | bytes, str]:
    """Check the layout and size of the file at `path`, and return its archive and SHA-256.

    A file in the format of PyTorch before 1.6, which is not a zip archive, is returned as bytes.
    """
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size) if size <= MAX_BYTES else b""
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    with _convert_errors(path):
        if size > MAX_BYTES:
            raise LimitExceededError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
        if is_legacy_format(data):
            return data, hashlib.sha256(data).hexdigest()
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise UnsupportedModelError(_describe_invalid_format(data))
        archive = zipfile.ZipFile(io.BytesIO(data))
        entries = {name.partition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in entries:
            raise UnsupportedModelError("this is a TorchScript export. Use the checkpoint that training saved")
        if "data.pkl" not in entries:
            raise UnsupportedModelError(
                "this is a zip archive, not a checkpoint. Unpack it and use the .pt file inside"
            )
        if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_BYTES:
            raise LimitExceededError(f"it unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return archive, hashlib.sha256(data).hexdigest()


@contextmanager
def _convert_errors(path: object) -> Iterator[None]:
    try:
        yield
    except DisallowedClassError as error:
        raise InputError(f"{path}: {_describe_disallowed_classes(error.names)}") from None
    except ModifiedModelError as error:
        raise InputError(f"{path}: {error}. {_TRUST_REPO_HINT}") from None
    except LimitExceededError as error:
        raise InputError(f"{path}: beyond the limits for a checkpoint: {error}") from None
    except UnsupportedModelError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # a damaged pickle can cause any exception type
        raise InputError(f"{path}: the checkpoint is damaged ({type(error).__name__}: {error!s:.300})") from error


def _describe_invalid_format(data: bytes) -> str:
    if data.startswith(b"PK") or is_legacy_format(data):
        return f"the file is truncated: it ends after {len(data):,} bytes. Download or copy it again"
    if data.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights. Run `git lfs pull`"
    if data.startswith(b"\x80"):
        return "this is a bare pickle, not a file that torch.save wrote"
    return "this is not a PyTorch checkpoint" if data else "the file is empty"


def _describe_disallowed_classes(names: list[str]) -> str:
    for family in FAMILIES:
        if description := family.describe_unsupported_classes(names):
            return description
    return f"it names code that is not part of stock YOLOv5: {', '.join(names)}. Nothing was run. {_TRUST_REPO_HINT}"
