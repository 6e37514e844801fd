"""Opening a camera or a URL. PyAV's errors quote the URL, which may hold a password, so none is passed on."""

import ssl
import sys
from dataclasses import dataclass
from typing import Any

import av
from av.container import InputContainer

from exporter.data.hls import DEMUXER_OPTIONS, HlsClient
from exporter.data.urls import get_scheme
from exporter.data.video import METADATA_OPTIONS

_OPEN_TIMEOUT = 10.0
_HLS_READ_TIMEOUT = 30.0
"""A live playlist sends no data for the duration of a segment."""
_PLAYLIST_FORMATS = {"hls", "dash", "concat", "imf"}
"""These demuxers open further URLs without the TLS options."""


class OpenError(Exception):
    """A source could not be opened. The message is the cause, without the URL."""


@dataclass(frozen=True)
class Connection:
    container: InputContainer
    is_http: bool = False
    hls_client: HlsClient | None = None

    @property
    def is_file(self) -> bool:
        """Whether the server declared a Content-Length for the video itself."""
        return self.is_http and self.hls_client is None and (self.container.size or 0) > 0


def open_connection(source: str, read_timeout: float) -> Connection:
    """Open a URL or a camera. Raises OpenError if that fails."""
    scheme = get_scheme(source)
    options = {"analyzeduration": "500000", "fpsprobesize": "3"}  # frames wait while a stream is analyzed
    if scheme is None:
        return Connection(_open_camera(source, read_timeout))
    if scheme not in ("http", "https"):
        if scheme in ("rtsp", "rtsps"):
            options["rtsp_transport"] = "tcp"  # UDP loses packets, and so parts of frames
        return Connection(_open_container(source, options, read_timeout))
    whitelist = {"format_whitelist": ",".join(sorted(av.formats_available - _PLAYLIST_FORMATS))}
    try:
        return Connection(_open_container(source, options | whitelist, read_timeout), is_http=True)
    except OpenError as error:
        if not isinstance(error.__context__, av.ArgumentError):  # which a format outside the whitelist raises
            raise
    client = HlsClient(source, _OPEN_TIMEOUT)
    try:
        container = _open_container(
            source, options | DEMUXER_OPTIONS, _HLS_READ_TIMEOUT, format="hls", io_open=client.open_resource
        )
    except OpenError as error:
        raise OpenError(client.last_error or str(error)) from None
    return Connection(container, is_http=True, hls_client=client)


def _open_camera(source: str, read_timeout: float) -> InputContainer:
    device_format = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")
    device = f"/dev/video{source}" if device_format == "v4l2" and source.isdecimal() else source
    options = {"framerate": "30"} if device_format == "avfoundation" else {}
    return _open_container(device, options, read_timeout, format=device_format)


def _open_container(source: str, options: dict[str, str], read_timeout: float, **arguments: Any) -> InputContainer:
    tls_options = {"tls_verify": "1"}
    if ca_file := ssl.get_default_verify_paths().cafile:  # PyAV's wheels look only where Red Hat keeps it
        tls_options["ca_file"] = ca_file
    try:
        container: InputContainer = av.open(
            source,
            container_options=options,
            options=tls_options,  # here they may go unused without a warning
            timeout=(_OPEN_TIMEOUT, read_timeout),
            **arguments,
            **METADATA_OPTIONS,
        )
    except av.ExitError:
        raise OpenError("the connection timed out") from None
    except av.FFmpegError as error:
        raise OpenError(str(error.strerror)) from None
    return container
