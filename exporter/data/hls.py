"""Fetching HLS playlists, keys and segments on behalf of FFmpeg's demuxer.

FFmpeg does not pass its TLS options on to these requests, and skips a segment that fails without reporting it.
"""

import base64
import io
import re
import ssl
import string
import urllib.request
from http.client import HTTPException, IncompleteRead
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urljoin, urlsplit

import av

DEMUXER_OPTIONS = {"http_persistent": "0", "http_multiple": "0"}
"""Both features require FFmpeg's own HTTP client."""
_MAX_BUFFERED_BYTES = 1 << 28
_PLAYLIST_URI = re.compile(r'^[^#\s][^\r\n]*|(?<=URI=")[^"]+', re.MULTILINE)
_REQUEST_ERRORS = (OSError, HTTPException, ValueError, av.FFmpegError)


class HlsClient:
    """Verifies certificates as Python does, and records what failed. No message contains a URL."""

    def __init__(self, url: str, timeout: float) -> None:
        self.failure_count = 0
        self.last_error: str | None = None
        self.has_ended = False
        """Whether a playlist had EXT-X-ENDLIST."""
        self.has_discontinuity = False
        """Whether a playlist had EXT-X-DISCONTINUITY, which permits a jump in the timestamps."""
        self._timeout = timeout
        self._playlist_urls = {url}
        self._schemes = ("https", "data") if urlsplit(url).scheme == "https" else ("http", "https", "data")
        self._passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        self._opener = urllib.request.OpenerDirector()  # build_opener would add file: and ftp:
        for handler in (
            urllib.request.ProxyHandler(),
            urllib.request.HTTPHandler(),
            urllib.request.HTTPSHandler(context=ssl.create_default_context()),
            urllib.request.DataHandler(),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPBasicAuthHandler(self._passwords),
            urllib.request.HTTPDigestAuthHandler(self._passwords),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
        ):
            self._opener.add_handler(handler)

    def open_resource(self, url: str, flags: int, options: dict[str, str]) -> Any:
        """Fetch `url` as PyAV's `io_open` callback. Return an empty file on failure, so that demuxing continues."""
        try:
            return io.BytesIO(self._fetch_resource(url, options))
        except _REQUEST_ERRORS as error:
            self.last_error = _describe_error(error)
            if url not in self._playlist_urls:  # a failed reload ends the connection instead
                self.failure_count += 1
            return io.BytesIO()

    def _fetch_resource(self, url: str, options: dict[str, str]) -> bytes:
        if url.startswith(("crypto+", "crypto:")):
            return _decrypt_segment(self._download_resource(url[len("crypto+") :], options)[0], options)
        data, final_url = self._download_resource(url, options)
        if not data.startswith(b"#EXTM3U"):
            return data
        self._playlist_urls.add(url)
        playlist = data.decode(errors="replace")
        self.has_ended |= "#EXT-X-ENDLIST" in playlist
        self.has_discontinuity |= bool(re.search(r"#EXT-X-DISCONTINUITY\s", playlist))
        # FFmpeg would resolve relative URIs against `url`, since it does not see redirects.
        return _PLAYLIST_URI.sub(lambda match: urljoin(final_url, match[0]), playlist).encode()

    def _download_resource(self, url: str, options: dict[str, str]) -> tuple[bytes, str]:
        """Return the body, or the byte range in `options`, and the URL after redirects."""
        self._check_scheme(url)
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        if parts.username:
            credentials = unquote(parts.username), unquote(parts.password or "")
            self._passwords.add_password(None, f"{parts.scheme}://{host}/", *credentials)
        request = urllib.request.Request(quote(parts._replace(netloc=host).geturl(), string.punctuation))
        start, end = int(options.get("offset", 0)), int(options.get("end_offset", 0))
        if end:
            request.add_header("Range", f"bytes={start}-{end - 1}")
        with self._opener.open(request, timeout=self._timeout) as response:
            self._check_scheme(response.url)
            data = response.read(_MAX_BUFFERED_BYTES + 1)
            if len(data) > _MAX_BUFFERED_BYTES:
                raise URLError(f"a response exceeds {_MAX_BUFFERED_BYTES:,} bytes")
            if getattr(response, "length", None):
                raise IncompleteRead(b"")
            return data[start:end] if end and response.status != 206 else data, response.url

    def _check_scheme(self, url: str) -> None:
        if (scheme := urlsplit(url).scheme) not in self._schemes:
            raise URLError(f"the playlist leads to a URL with scheme {scheme!r}, expected one of {self._schemes}")


def _decrypt_segment(data: bytes, options: dict[str, str]) -> bytes:
    """Decrypt AES-128 with FFmpeg's crypto protocol. `options` holds the key and IV that the demuxer chose."""
    url = f"crypto:data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    with av.open(url, format="data", container_options={name: options[name] for name in ("key", "iv")}) as container:
        return b"".join(map(bytes, container.demux()))


def _describe_error(error: BaseException) -> str:
    """Name the cause without the exception's text, which may quote the URL."""
    if isinstance(error, HTTPError):
        error.close()
        return f"HTTP status {error.code}"
    if isinstance(error, URLError):
        return error.reason if isinstance(error.reason, str) else _describe_error(error.reason)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"certificate verification failed: {error.verify_message}"
    return getattr(error, "strerror", None) or type(error).__name__
