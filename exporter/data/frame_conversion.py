"""Converting a decoded video frame to upright BGR."""

import threading
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from exporter.core.boxes import Image
from exporter.data.orientation import Orientation, apply_orientation

COLOR_MATRICES = {0: 0, 1: 1, 2: 2, 3: 2, 4: 4, 5: 5, 6: 6, 7: 7, 9: 9, 10: 9}
"""Maps each supported H.273 color matrix to the one used for conversion. FFmpeg converts neither 3 (reserved, treated
as 2, unspecified) nor 10 (the constant-luminance form of 9, BT.2020)."""
_thread_state = threading.local()


def read_frame_orientation(frame: av.VideoFrame) -> Orientation:
    """Read the display matrix, which maps (x, y) to (ax + cy, bx + dy)."""
    matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


def convert_frame(frame: av.VideoFrame, display_width: int, orientation: Orientation) -> Image:
    """Convert `frame` to BGR, scale it to `display_width`, then apply `orientation`. Thread-safe."""
    if not hasattr(_thread_state, "reformatter"):
        _thread_state.reformatter = VideoReformatter()
    image = _thread_state.reformatter.reformat(frame, width=display_width, format="bgr24", threads=1).to_ndarray()
    if frame.format.name == "bgr24":  # `image` then aliases the decoder's buffer, which drawing must not modify
        image = image.copy()
    return apply_orientation(image, orientation)
