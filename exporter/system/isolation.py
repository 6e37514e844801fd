"""Calling a function in a child process, so that a crash in a native library becomes an exception."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from exporter.errors import ExporterError

T = TypeVar("T")
_READY = b"\nyolo-export replies\n"
"""Ends whatever a site hook printed before standard output was redirected."""


class ChildProcessFailure(ExporterError):
    """The child process crashed, timed out, or raised an exception that is not an `ExporterError`."""


def call_in_subprocess(
    function: Callable[..., T],
    *arguments: object,
    on_message: Callable[[Any], None] | None = None,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> T:
    """Return `function(*arguments)`, or raise its `ExporterError`. Log records are forwarded, and output is dropped.

    The working directory is an empty one, so paths must be absolute. With `on_message`, the function's first argument
    is a callable that passes a value to it. If `on_message` raises, the child process is killed.
    """
    with tempfile.TemporaryDirectory(prefix="yolo-export-") as directory:
        request, log = Path(directory, "request"), Path(directory, "log")
        request.write_bytes(pickle.dumps((function, arguments, on_message is not None)))
        command = [sys.executable, "-c", f"from {__name__} import serve_request; serve_request()"]
        with (
            request.open("rb") as stdin,
            log.open("wb") as stderr,
            subprocess.Popen(
                command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, cwd=directory, env=environment
            ) as child,
        ):
            start, timer = time.monotonic(), threading.Timer(timeout or threading.TIMEOUT_MAX, child.kill)
            timer.start()
            try:
                result: T = _receive_result(child, on_message)
                return result
            except (EOFError, pickle.UnpicklingError):
                status = child.wait()
                if timeout and time.monotonic() - start >= timeout:
                    raise ChildProcessFailure(f"timed out after {timeout:g} s") from None
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise ChildProcessFailure(": ".join(filter(None, [describe_exit(status), last_line]))) from None
            finally:
                timer.cancel()
                child.kill()


def describe_exit(status: int) -> str:
    return f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def serve_request() -> None:
    """Run the requested function. This is the child process's entry point."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    replies.write(_READY)

    def send(kind: str, value: object) -> None:
        replies.write(pickle.dumps((kind, value)))
        replies.flush()

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send("log", (record.name, record.levelno, record.getMessage()))

    logging.getLogger("exporter").addHandler(Forwarder())
    try:
        function, arguments, sends_messages = pickle.load(sys.stdin.buffer)
        if sends_messages:
            function = partial(function, partial(send, "message"))
        send("result", function(*arguments))
    except ExporterError as error:
        send("error", error)
    except Exception as error:
        send("error", ChildProcessFailure(f"{type(error).__name__}: {error}".strip()))


def _receive_result(child: "subprocess.Popen[bytes]", on_message: Callable[[Any], None] | None) -> Any:
    assert child.stdout
    next((line for line in child.stdout if line == _READY[1:]), None)
    while True:
        kind, value = pickle.load(child.stdout)
        if kind == "result":
            return value
        if kind == "error":
            raise value
        if kind == "log":
            name, level, message = value
            logging.getLogger(name).log(level, "%s", message)
        elif on_message:
            on_message(value)
