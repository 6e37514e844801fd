"""Triton's model config and inference calls, over gRPC and HTTP. A transport is thread-safe."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from exporter.runtime.triton.address import Address

UNAVAILABLE = "UNAVAILABLE"
_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1))
"""Without a local subchannel pool, all channels share one connection and therefore one server replica."""


class RequestError(Exception):
    """One call failed. `status` is the HTTP status code or the gRPC status name."""

    def __init__(self, message: object, status: object) -> None:
        super().__init__(" ".join(str(message).split())[:400])  # a proxy may return a whole HTML page
        self.status = str(status).removeprefix("StatusCode.")


class GrpcTransport:
    def __init__(self, address: Address) -> None:
        from tritonclient import grpc

        self._address, self._library, self._local = address, grpc, threading.local()

    def get_model_config(self, model: str, version: str) -> dict[str, Any]:
        response = self._call_client(lambda client: client.get_model_config, model, version, as_json=True)
        return dict(response["config"])

    def run_inference(self, model: str, version: str, input_bytes: Mapping[str, bytes], outputs: Sequence[str]) -> Any:
        inputs, requested_outputs = _make_request_tensors(self._library, input_bytes, outputs)
        return self._call_client(lambda client: client.infer, model, inputs, version, requested_outputs)

    def _call_client(self, get_method: Callable[[Any], Any], *args: object, **kwargs: object) -> Any:
        address, local = self._address, self._local
        if not hasattr(local, "client"):
            local.client = self._library.InferenceServerClient(
                address.server, ssl=address.tls, channel_args=_CHANNEL_OPTIONS
            )
        try:
            call = get_method(local.client)
            return call(*args, headers={**address.headers}, client_timeout=address.options.timeout, **kwargs)
        except self._library.InferenceServerException as error:
            del local.client  # a failed channel backs off before it reconnects; a new one does not
            raise RequestError(error.message(), error.status()) from None


class HttpTransport:
    """Uses tritonclient only for serialization, because its sockets are bound to one thread and leak when that ends."""

    def __init__(self, address: Address) -> None:
        import urllib3
        from tritonclient import http

        self._address, self._library = address, http
        self._pool = urllib3.PoolManager(maxsize=256, timeout=address.options.timeout, retries=False)

    def get_model_config(self, model: str, version: str) -> dict[str, Any]:
        return dict(json.loads(self._send_request("GET", model, version, "config", {}).data))

    def run_inference(self, model: str, version: str, input_bytes: Mapping[str, bytes], outputs: Sequence[str]) -> Any:
        client = self._library.InferenceServerClient
        body, header_length = client.generate_request_body(*_make_request_tensors(self._library, input_bytes, outputs))
        response = self._send_request("POST", model, version, "infer", {_JSON_LENGTH_HEADER: str(header_length)}, body)
        return client.parse_response_body(response.data, header_length=response.headers.get(_JSON_LENGTH_HEADER))

    def _send_request(
        self, method: str, model: str, version: str, action: str, headers: dict[str, str], body: bytes | None = None
    ) -> Any:
        from urllib3.exceptions import HTTPError

        address, version_path = self._address, f"versions/{version}/" if version else ""
        url = f"{'https' if address.tls else 'http'}://{address.server}/v2/models/{model}/{version_path}{action}"
        try:
            response = self._pool.request(method, url, body=body, headers=address.headers | headers, redirect=False)
        except HTTPError as error:
            raise RequestError(error.__cause__ or error, UNAVAILABLE) from None
        if response.status == 200:
            return response
        try:
            message = json.loads(response.data)["error"]
        except (ValueError, LookupError, TypeError):
            message = f"{response.status} {response.reason}"
        raise RequestError(message, response.status)


def _make_request_tensors(
    library: Any, input_bytes: Mapping[str, bytes], outputs: Sequence[str]
) -> tuple[list[Any], list[Any]]:
    """Return the inputs and requested outputs for a batch of one. Every input is a byte string."""
    inputs = [library.InferInput(name, [1, 1], "BYTES") for name in input_bytes]
    for tensor, data in zip(inputs, input_bytes.values(), strict=True):
        tensor.set_data_from_numpy(np.array([[data]], object))
    return inputs, [library.InferRequestedOutput(name) for name in outputs]
