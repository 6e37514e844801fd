"""Caching TensorRT's kernel timings between builds.

They depend on layer shapes, TensorRT and the GPU, never on weights, so they cannot make an engine stale. A file
starts with a line naming what it was measured on and a checksum; one that does not match is not used.
"""

import hashlib
import logging
from pathlib import Path

from exporter.engine.builders import Builder
from exporter.errors import ExporterError, InputError
from exporter.system.atomic_write import write_atomically
from exporter.system.cache import get_cache_directory

_MAGIC = b"yolo-export timings "
_log = logging.getLogger(__name__)


class TimingCache:
    def __init__(self, builder: Builder, path: Path | None) -> None:
        self._key = f"{builder.name} {builder.version} {builder.gpu.name if builder.gpu else ''}".encode()
        directory = get_cache_directory()
        self.path = path or (directory and directory / f"{hashlib.sha256(self._key).hexdigest()[:16]}.timings")
        self._explicit_path = path is not None

    def load_timings(self) -> bytes | None:
        try:
            content = self.path.read_bytes() if self.path else b""
        except OSError:
            return None
        if self._explicit_path and content and not content.startswith(_MAGIC):
            raise InputError(
                f"{self.path} is not a timing cache of yolo-export, and would be overwritten. Name another"
            )
        timings = content.partition(b"\n")[2]
        return timings if content == self._add_header(timings) else None

    def save_timings(self, timings: bytes) -> None:
        if self.path is None:
            return
        try:
            write_atomically(self.path.parent, {self.path.name: self._add_header(timings)})
        except (ExporterError, OSError) as error:  # the engine is worth more than the cache
            _log.warning("The timing cache was not saved: %s", error)

    def _add_header(self, timings: bytes) -> bytes:
        return b"%s%s %s\n%s" % (_MAGIC, self._key, hashlib.sha256(timings).hexdigest().encode(), timings)
