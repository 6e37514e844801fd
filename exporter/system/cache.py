"""The user's cache directory. An unusable directory or a corrupt entry is a cache miss, never an error."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from exporter.errors import ExporterError
from exporter.system.atomic_write import write_atomically

_MAX_KEYS = 8
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path | None:
    """Return None if the user has no home directory, as a container's arbitrary user ID does not."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "yolo-export")
    except RuntimeError:
        return None


class Cache:
    """Checksummed entries for one `key`. Each `kind` keeps the entries of its 8 most recently used keys."""

    def __init__(self, kind: str, *key: object) -> None:
        root = get_cache_directory()
        self.directory = root and root / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]

    def read_entry(self, name: str) -> bytes | None:
        """Return the entry, or None if it is absent, unreadable or corrupt."""
        stored = b""
        if self.directory:
            with contextlib.suppress(OSError):
                stored = (self.directory / name).read_bytes()
        checksum, data = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
        return data if hashlib.sha256(data).digest() == checksum else None

    def write_entry(self, name: str, data: bytes) -> None:
        if self.directory:
            with contextlib.suppress(ExporterError, OSError):
                write_atomically(self.directory, {name: hashlib.sha256(data).digest() + data})

    def evict_old_keys(self) -> None:
        """Mark this key as used, and delete the least recently used keys of its kind."""
        if self.directory:
            with contextlib.suppress(OSError):
                os.utime(self.directory)
                directories = self.directory.parent.glob("[0-9a-f]" * 32)
                for directory in sorted(directories, key=lambda path: path.stat().st_mtime)[:-_MAX_KEYS]:
                    shutil.rmtree(directory)
