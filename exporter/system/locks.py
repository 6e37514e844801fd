"""Advisory file locks between processes. The operating system releases them when a process dies."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from exporter.errors import InputError

_WINDOWS_LOCK_OFFSET = 2**31 - 2
"""Windows' locks are mandatory, so the locked byte lies beyond the data that other processes read."""


class LockHeldError(InputError):
    """Another process, or another call in this one, holds the lock."""


def lock_descriptor(descriptor: int, *, blocking: bool) -> bool:
    """Lock an open file until it is closed. Return False if it is locked elsewhere and `blocking` is False.

    A file system without locks counts as unlocked.
    """
    try:
        if sys.platform == "win32":
            import msvcrt

            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            os.lseek(descriptor, _WINDOWS_LOCK_OFFSET, os.SEEK_SET)
            try:
                msvcrt.locking(descriptor, msvcrt.LK_LOCK if blocking else msvcrt.LK_NBLCK, 1)
            finally:
                os.lseek(descriptor, position, os.SEEK_SET)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


@contextlib.contextmanager
def hold_lock_file(path: Path, message: str) -> Iterator[None]:
    """Create and lock `path`, and delete it on exit. Raise `LockHeldError(message)` if it is locked elsewhere."""
    while True:
        try:
            file = path.open("ab")
        except OSError as error:
            raise InputError(f"cannot write to {path.parent}: {error.strerror}") from error
        if not lock_descriptor(file.fileno(), blocking=False):
            file.close()
            raise LockHeldError(message)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                break
        file.close()  # its previous holder deleted it between open() and the lock
    with file:
        try:
            yield
        finally:
            if sys.platform == "win32":  # which cannot delete an open file
                file.close()
            with contextlib.suppress(OSError):
                path.unlink()
