"""The URL of a model on a Triton server. A password in it is sent to that server, and appears nowhere else."""

import base64
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

import msgspec

from exporter.data.images import PathLike
from exporter.errors import InputError

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "https": 443, "grpcs": 443}
_URL_PATTERN = re.compile(
    r"(?P<scheme>\w+(?=://)|https?|grpcs?)://?(?:(?P<login>.*)@)?(?P<rest>.*)", re.IGNORECASE | re.DOTALL
)
"""A `Path` keeps only one of the slashes. The login may contain any character, as passwords are rarely escaped."""
_URL_FORMAT_HINT = "Write it as grpc://HOST:8001/NAME or http://HOST:8000/NAME"


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The URL's query parameters."""

    requests: Annotated[int, msgspec.Meta(ge=1, le=256)] = 16
    """The maximum number of concurrent requests."""
    timeout: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 20
    """Seconds to wait for one response."""
    retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = 4
    version: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass(frozen=True)
class Address:
    redacted_url: str
    grpc: bool
    tls: bool
    server: str
    """Host and port, then any path that a proxy puts before Triton's own."""
    model: str
    options: Options
    headers: dict[str, str] = field(repr=False)


def is_url(model: PathLike) -> bool:
    return _URL_PATTERN.match(os.fspath(model)) is not None


def redact_url(model: PathLike) -> Path | str:
    """Return a URL without its credentials and query, or a file's path unchanged."""
    url = _URL_PATTERN.match(os.fspath(model))
    return f"{url['scheme']}://{re.split('[?#]', url['rest'])[0]}" if url else Path(model)


def parse_address(model: PathLike) -> Address:
    url, redacted_url = _URL_PATTERN.match(os.fspath(model)), str(redact_url(model))
    if url is None or (scheme := url["scheme"].lower()) not in _DEFAULT_PORTS:
        raise InputError(
            f"{redacted_url}: a Triton URL starts with one of {', '.join(_DEFAULT_PORTS)}. {_URL_FORMAT_HINT}"
        )
    try:
        parts = urlsplit(f"//{url['rest']}")
        host = parts.netloc if parts.port is not None else f"{parts.netloc.rstrip(':')}:{_DEFAULT_PORTS[scheme]}"
        options = msgspec.convert(dict(parse_qsl(parts.query, keep_blank_values=True)), Options, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{redacted_url}: {error}. The query takes {', '.join(Options.__struct_fields__)}") from None
    except ValueError:
        raise InputError(f"{redacted_url}: the host or port is not valid. {_URL_FORMAT_HINT}") from None
    prefix, _, name = parts.path.rstrip("/").rpartition("/")
    is_grpc = scheme.startswith("grpc")
    if name.lower().endswith((".onnx", ".engine", ".pt")):
        raise InputError(
            f"{redacted_url} names a file, and nothing is downloaded. Give a local file, or a model on Triton"
        )
    if not parts.hostname or not re.fullmatch(r"[\w.-]+", name, re.ASCII) or (is_grpc and prefix):
        raise InputError(f"{redacted_url} does not name a server and one of its models. {_URL_FORMAT_HINT}")
    headers = {}
    if url["login"]:
        headers["authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(os.fsencode(url['login']))).decode()}"
    return Address(redacted_url, is_grpc, scheme.endswith("s"), host + prefix, name, options, headers)
