"""Write annotated frames as H.264 in MP4."""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from exporter.core.boxes import Image
from exporter.data.frames import Frame
from exporter.data.video import CODEC_THREADS
from exporter.errors import ExporterError

_TIME_BASE = Fraction(1, 90_000)
_ENCODER_OPTIONS = {"preset": "ultrafast", "qp": "26", "g": "60", "x264-params": "merange=4"}
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented", "flush_packets": "1"}
"""The file is fragmented until it is closed, so that a killed process leaves a playable video."""
_BT601, _LIMITED_RANGE = 6, 1


def to_video_frame(image: Image) -> av.VideoFrame:
    """Convert BGR to YUV 4:2:0, and pad an odd width or height by one pixel. This is thread-safe."""
    height, width = image.shape[:2]
    padded = (
        cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE) if (height | width) & 1 else image
    )
    return av.VideoFrame.from_ndarray(np.asarray(cv2.cvtColor(padded, cv2.COLOR_BGR2YUV_I420), np.uint8), "yuv420p")


class VideoWriter:
    """Keeps timestamps, so the duration is that of the source even if frames are skipped. Audio is dropped."""

    def __init__(self, path: Path, first_frame: Frame, video_frame: av.VideoFrame, stride: int) -> None:
        self._path, self._last_pts, self._is_closed = path, -1, False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._container = av.open(str(path.absolute()), "w", "mp4", container_options=_MUXER_OPTIONS)
        except OSError as error:
            raise self._make_write_error(error) from None
        self._stream = self._container.add_stream("libx264", first_frame.footage.rate / stride, _ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.width, codec.height, codec.pix_fmt, codec.time_base = (
            video_frame.width,
            video_frame.height,
            "yuv420p",
            _TIME_BASE,
        )
        codec.thread_type, codec.thread_count = "FRAME", CODEC_THREADS
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE  # as OpenCV converts
        self._frame_duration = round(stride / first_frame.footage.rate / _TIME_BASE)

    def write_frame(self, frame: Frame, video_frame: av.VideoFrame) -> None:
        """Encode `video_frame` at the timestamp of `frame`, scaled to the size of the first frame."""
        self._last_pts = max(self._last_pts + 1, round(frame.seconds / _TIME_BASE))
        video_frame.pts, video_frame.time_base = self._last_pts, _TIME_BASE
        self._encode_frame(video_frame)

    def close(self) -> None:
        """Flush the encoder and finish the file. Does nothing after a failed write, which has already raised."""
        if self._is_closed:
            return
        self._encode_frame(None)
        self._is_closed = True
        try:
            self._container.close()
        except (OSError, av.FFmpegError) as error:
            raise self._make_write_error(error) from None

    def _encode_frame(self, video_frame: av.VideoFrame | None) -> None:
        try:
            for packet in self._stream.encode(video_frame):
                packet.duration = self._frame_duration
                self._container.mux(packet)
        except (OSError, av.FFmpegError) as error:
            self._is_closed = True  # the muxer accepts no packet after a failure
            with suppress(OSError, av.FFmpegError):
                self._container.close()
            raise self._make_write_error(error) from None

    def _make_write_error(self, error: OSError | av.FFmpegError) -> ExporterError:
        return ExporterError(f"cannot write {self._path}: {error.strerror}")
