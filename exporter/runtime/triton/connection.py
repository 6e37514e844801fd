"""Calls to a Triton server, with bounded retries."""

import importlib.util
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from exporter.errors import ExporterError, InputError
from exporter.runtime.triton.address import Address
from exporter.runtime.triton.transports import UNAVAILABLE, GrpcTransport, HttpTransport, RequestError

T = TypeVar("T")

_RETRYABLE_STATUSES = {"429", "502", "503", "504", UNAVAILABLE, "DEADLINE_EXCEEDED", "CANCELLED"}
"""Statuses of an overloaded, restarting or unreachable server. Any other status would recur."""
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 4.0
_FAIL_FAST_SECONDS = 0.5
"""After a call exhausts its retries, queued calls fail immediately for this duration."""


class ServerUnavailableError(ExporterError):
    """Every attempt timed out, or found the server unreachable or overloaded."""


def require_tritonclient() -> None:
    if not all(map(importlib.util.find_spec, ("tritonclient", "grpc", "geventhttpclient"))):
        raise InputError("Triton needs its client library. Install it with: pip install 'tritonclient[grpc,http]'")


class Connection:
    """Thread-safe. A call raises `ServerUnavailableError`, or `RequestError` for an error response."""

    def __init__(self, address: Address) -> None:
        require_tritonclient()
        self._transport = GrpcTransport(address) if address.grpc else HttpTransport(address)
        self._max_attempts = address.options.retries + 1
        self._last_failure = -math.inf, ""

    def get_model_config(self, model: str, version: str) -> dict[str, Any]:
        return self._call_with_retries(lambda: self._transport.get_model_config(model, version))

    def run_inference(
        self, model: str, version: str, inputs: Mapping[str, bytes], outputs: Sequence[str]
    ) -> list[NDArray[Any]]:
        response = self._call_with_retries(lambda: self._transport.run_inference(model, version, inputs, outputs))
        return [response.as_numpy(name) for name in outputs]

    def _call_with_retries(self, function: Callable[[], T]) -> T:
        failure_time, message = self._last_failure
        if time.monotonic() < failure_time + _FAIL_FAST_SECONDS:
            raise ServerUnavailableError(message)
        for attempt in range(self._max_attempts):
            if attempt:
                time.sleep(
                    min(_INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1), _MAX_BACKOFF_SECONDS)
                    * random.uniform(0.75, 1.25)
                )
            try:
                return function()
            except RequestError as error:
                if error.status not in _RETRYABLE_STATUSES:
                    raise
                message = (
                    f"no response after {self._max_attempts} attempt{'' if self._max_attempts == 1 else 's'} ({error})"
                )
            except (ValueError, TypeError) as error:
                raise RequestError(f"a response that is not in Triton's protocol ({error})", None) from None
        self._last_failure = time.monotonic(), message
        raise ServerUnavailableError(message)
