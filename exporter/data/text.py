"""Reading UTF-8 text files, with limits on their size."""

import io
from collections.abc import Iterator
from pathlib import Path

from exporter.errors import InputError

MAX_SETTINGS_BYTES = 4 << 20
_MAX_LIST_BYTES = 1 << 30
_MAX_LINE_COUNT = 3_000_000


def read_text(path: Path, max_bytes: int) -> str:
    """Read UTF-8, with or without a BOM, and normalize the line endings. Raises InputError for any other encoding."""
    try:
        text = io.TextIOWrapper(io.BytesIO(_read_bytes(path, max_bytes)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        cause = f"byte 0x{error.object[error.start]:02x}: {error.reason}"
        raise InputError(f"{path}: not UTF-8 text ({cause}). Save it as UTF-8") from error
    if "\0" in text:  # ASCII characters in UTF-16 without a BOM are also valid UTF-8
        raise InputError(f"{path}: not UTF-8 text (it contains NUL bytes, as UTF-16 does). Save it as UTF-8")
    return text


def read_text_lines(path: Path, max_bytes: int) -> Iterator[tuple[int, str]]:
    """Return the line number and the stripped text of each line that is not blank."""
    text = read_text(path, max_bytes)
    if (line_count := text.count("\n")) > _MAX_LINE_COUNT:
        raise InputError(f"{path}: it has {line_count:,} lines, and the limit for such a file is {_MAX_LINE_COUNT:,}")
    lines = enumerate(text.split("\n"), 1)
    return ((line_number, line.strip()) for line_number, line in lines if line.strip())


def read_list_file(path: Path) -> Iterator[tuple[str, str]]:
    """Return each entry of a file that lists paths, with its `path:line_number` for error messages."""
    return ((line, f"{path}:{line_number}") for line_number, line in read_text_lines(path, _MAX_LIST_BYTES))


def describe_hidden_characters(content: bytes) -> str:
    """Return a suffix for a parse error that locates the first no-break space (U+00A0), which editors do not show."""
    prefix, space, _ = content.partition("\xa0".encode())
    if not space:
        return ""
    return f". Line {len((prefix + space).splitlines())} has a no-break space: replace it with an ASCII space"


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise InputError(f"{path}: it has {size:,} bytes, and the limit for such a file is {max_bytes:,}")
        if path.is_file():
            return path.read_bytes()
        with path.open("rb") as stream:  # a pipe or a device reports no size
            content = stream.read(max_bytes)
            if stream.read(1):
                raise InputError(f"{path}: it has more than {max_bytes:,} bytes, the limit for such a file")
        return content
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
