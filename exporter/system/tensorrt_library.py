"""Importing TensorRT or TensorRT-RTX, with a logger that keeps its errors."""

import importlib
import logging
from collections import deque
from functools import cache
from typing import Any

_log = logging.getLogger(__name__)


class Library:
    """A failed call returns None or False, and gives its cause only to `logger`."""

    def __init__(self, package: str) -> None:
        trt = self.trt = importlib.import_module(package.replace("-", "_"))
        errors = self._errors = deque[str](maxlen=3)

        class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                    errors.append(message.strip())
                elif severity == trt.ILogger.Severity.WARNING:
                    _log.warning("TensorRT: %s", message)

        self.logger = Logger()

    def pop_errors(self) -> str:
        text = "; ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return text


@cache
def load_library(package: str) -> Library:
    """Return the one `Library` for `package`: TensorRT keeps its first logger for the life of the process."""
    return Library(package)
