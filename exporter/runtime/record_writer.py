"""The destination of a run's JSON or CSV records, which only ever holds complete records."""

import contextlib
import io
import os
import sys
from pathlib import Path
from typing import BinaryIO

from exporter.data.images import PathLike
from exporter.runtime.records import is_json_line
from exporter.system.atomic_write import check_writable
from exporter.system.interrupts import defer_interrupts
from exporter.system.locks import LockHeldError, lock_descriptor
from exporter.system.ownership import ChecksumIndex, check_replaceable, hash_file


class RecordWriter:
    """Opens a file only at the first record, so that a failing model does not truncate an existing file."""

    def __init__(self, destination: PathLike | BinaryIO, *, overwrite: bool) -> None:
        """`destination` is a path, a binary stream, or "-" for standard output."""
        self._resources = contextlib.ExitStack()
        self._stream: BinaryIO | None = None
        self._index: ChecksumIndex | None = None
        self._byte_count = 0
        if not isinstance(destination, str | os.PathLike):
            self._stream = destination
        elif destination == "-":
            self._stream = sys.stdout.buffer
        else:
            self._path = path = Path(destination)
            if path.is_file() or path.is_dir() or not path.exists():  # not a pipe or a device
                check_writable(path.parent)
                index = self._index = ChecksumIndex(path.resolve().parent)
                check_replaceable(
                    [path],
                    lambda path: not path.stat().st_size or index.verify_file(path.resolve(), _has_only_records),
                    overwrite=overwrite,
                )

    def write_record(self, line: str) -> None:
        data = line.encode(errors="backslashreplace")
        stream = self._stream = self._stream or self._open_file()
        with defer_interrupts():
            remaining = data
            while remaining:
                written = stream.write(remaining)
                remaining = remaining[written:] if isinstance(stream, io.RawIOBase) else b""
            stream.flush()
            self._byte_count += len(data)

    def close(self) -> None:
        with self._resources:
            if self._index and self._stream:
                self._stream.truncate(self._byte_count)  # a full disk leaves part of a record
                self._index.record_checksums({self._path.resolve(): hash_file(self._path)})
                self._index.compact_entries()

    def _open_file(self) -> BinaryIO:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        file = self._resources.enter_context(self._path.open("ab", buffering=0))
        if self._index:
            if not lock_descriptor(file.fileno(), blocking=False):
                raise LockHeldError(f"another run is writing {self._path}. Choose another path")
            self._index.record_checksums({self._path.resolve(): None})
            file.truncate(0)
        return file


def _has_only_records(path: Path) -> bool:
    """Recognize the output of release 0.1.0 or of a killed run, whose last record may be truncated."""
    with path.open("rb") as file:
        prefix = b'{"source": "'
        if file.read(len(prefix)) != prefix:
            return False
        file.seek(0)
        return all(
            is_json_line(line) or (index > 0 and not line.endswith(b"\n") and prefix.startswith(line[: len(prefix)]))
            for index, line in enumerate(file)
        )
