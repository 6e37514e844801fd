"""Distinguishing cameras and network streams from files, and redacting their credentials."""

import os
import re
from pathlib import Path

DEFAULT_RECONNECT_TIMEOUT = 60.0
_URL = re.compile(r"([a-z][a-z0-9+]*(?=://)|rt[sm]ps?|https?)://?(.*)", re.IGNORECASE | re.DOTALL)
"""Also matches a single slash, as left by `Path` or a typo, so that such a URL is still redacted."""
_CAMERA = re.compile(r"\d+|video=.+")


def is_live(source: object) -> bool:
    """Return whether `source` is a URL, a camera index, a camera's device file, or Windows' `video=NAME`."""
    if not isinstance(source, str | os.PathLike):
        return False
    text = os.fspath(source)
    return bool(_URL.match(text) or text.startswith(("/dev/video", "/dev/v4l/")) or _is_camera_name(text))


def get_scheme(source: str) -> str | None:
    match = _URL.match(source)
    return match[1].lower() if match else None


def redact_credentials(source: str) -> str:
    """Reduce a URL to its scheme, host and port, since cameras also accept passwords in the path and the query."""
    match = _URL.match(source)
    if not match:
        return f"camera {source}"
    user_info, _, location = match[2].rpartition("@")
    host = None if re.search("[?=]", user_info) else re.match(r"(\[[\w:]*\]|[\w.-]*)(:\d+)?(?=[/?]|$)", location)
    return f"{match[1]}://{host[0] if host else '...'}"


def _is_camera_name(text: str) -> bool:
    return bool(_CAMERA.fullmatch(text)) and not Path(text).exists()
