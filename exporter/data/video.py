"""Reading a video as numbered, timestamped frames, and reporting the missing ones."""

import os
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from exporter import MAX_PIXELS
from exporter.data.frame_conversion import COLOR_MATRICES, convert_frame, read_frame_orientation
from exporter.data.frames import Footage, Frame, Gap
from exporter.data.gaps import CONTINUOUS_FORMATS, GapDetector
from exporter.data.hls import HlsClient
from exporter.data.images import PathLike
from exporter.data.packet_decoder import PacketDecoder
from exporter.data.replay import PacketHistory
from exporter.data.truncation import is_truncated
from exporter.errors import InputError

CODEC_THREADS = min(8, max(1, (os.cpu_count() or 1) // 2))
"""More threads would only compete with inference for CPU time and memory."""
METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
"""For `av.open`. Before version 19, which dropped the argument, a title that is not UTF-8 makes it raise."""


def read_video(path: PathLike, stride: int = 1, footage: Footage | None = None) -> Iterator[Frame]:
    """Yield every `stride`th frame.

    Raises InputError if the file cannot be opened. Truncation, damage and gaps are reported in `footage.problem`.
    """
    path = Path(path)
    footage = footage or Footage(str(path), path)
    try:  # A file with a video suffix may be a playlist, which must not open network URLs.
        container = av.open(str(path.absolute()), container_options={"protocol_whitelist": "file"}, **METADATA_OPTIONS)
    except av.FFmpegError as error:
        raise InputError(f"{path}: cannot be opened as a video ({error.strerror})") from None
    with container:
        yield from VideoDecoder(container, footage).read_recording(stride, is_truncated(path, container.format.name))


class VideoDecoder:
    """Decodes a container's main video track once.

    `hls_client` is the one that feeds `container`, if any. Frames whose packets are in `history` are omitted.
    """

    def __init__(
        self,
        container: InputContainer,
        footage: Footage,
        hls_client: HlsClient | None = None,
        history: PacketHistory | None = None,
    ) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise InputError(f"{footage.name}: it has no video track that can be decoded")
        codec = stream.codec_context
        if codec.width * codec.height > MAX_PIXELS:
            raise InputError(
                f"{footage.name}: frames of {codec.width}x{codec.height} have more than {MAX_PIXELS:,} pixels"
            )
        if codec.colorspace not in COLOR_MATRICES:
            raise InputError(f"{footage.name}: H.273 color matrix {codec.colorspace} cannot be converted to RGB")
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        self._container, self._stream, self._footage = container, stream, footage
        self._hls_client, self._packet_decoder = hls_client, PacketDecoder(container, stream, footage, history)
        aspect_ratio = stream.sample_aspect_ratio
        self._container_aspect_ratio = aspect_ratio if aspect_ratio != codec.sample_aspect_ratio else None
        footage.rate = _to_fraction(stream.guessed_rate or stream.average_rate or footage.rate)

    def read_recording(self, stride: int, is_known_truncated: bool = False) -> Iterator[Frame]:
        """Yield the frames of a finite source, then set `footage.problem` if it is incomplete."""
        footage, cause = self._footage, None
        footage.declared = self._stream.frames or None
        codec = self._stream.codec_context  # threads delay frames, and so do not suit a live source
        codec.thread_type, codec.thread_count = "AUTO", CODEC_THREADS
        try:
            yield from self.read_frames(stride)
        except av.FFmpegError as error:
            cause = f" ({error.strerror})"
        if cause or is_known_truncated or self._packet_decoder.has_ended_early():
            declared_suffix = f" of {footage.declared}" if footage.declared else ""
            footage.problem = f"it is truncated after {footage.decoded}{declared_suffix} frames{cause or ''}"
        elif problem := self.describe_missing_frames():
            footage.problem = problem
        elif not footage.decoded:
            footage.problem = "it has no frames"

    def describe_missing_frames(self) -> str | None:
        """Describe the damaged frames, failed HLS requests and gaps so far, or return None if there were none."""
        footage, client, causes = self._footage, self._hls_client, []
        if footage.damaged:
            causes.append(f"{footage.damaged} frames are damaged")
        if client and client.failure_count:
            causes.append(f"{client.failure_count} HLS requests failed ({client.last_error})")
        if footage.gaps:
            seconds, first = sum(gap.seconds for gap in footage.gaps), footage.gaps[0].next_frame
            causes.append(f"{seconds:.2f} s are missing in {len(footage.gaps)} gaps, the first before frame {first}")
        return f"{'; '.join(causes)}; {footage.decoded} frames were decoded" if causes else None

    def read_frames(self, stride: int) -> Iterator[Frame]:
        """Yield every `stride`th frame. Frame numbers continue from `footage.decoded`."""
        self._footage.stride = stride
        footage, orientation, start_time, seconds = self._footage, None, 0.0, 0.0
        gap_detector = GapDetector(float(1 / footage.rate))
        for frame in self._packet_decoder.decode_frames():
            if orientation is None:
                orientation, start_time = read_frame_orientation(frame), frame.time or 0
            elif frame.time is not None and frame.time - start_time > seconds:
                self._record_gap(gap_detector, frame.time - start_time - seconds)
                seconds = frame.time - start_time
            else:  # the timestamp is missing, or it did not increase
                seconds += float(1 / footage.rate)
                start_time = start_time if frame.time is None else frame.time - seconds
            number = footage.decoded
            footage.decoded += 1
            footage.damaged += frame.is_corrupt
            if number % stride:
                footage.skipped += 1
            else:
                convert = partial(convert_frame, frame, self._get_display_width(frame), orientation)
                yield Frame(footage, number, seconds, convert)

    def _record_gap(self, gap_detector: GapDetector, interval: float) -> None:
        if self._container.format.name not in CONTINUOUS_FORMATS:
            return
        if (client := self._hls_client) and client.has_discontinuity and not client.failure_count:
            return
        if seconds := gap_detector.measure_gap(interval, self._packet_decoder.has_recent_packet_loss):
            self._footage.gaps.append(Gap(self._footage.decoded, seconds))

    def _get_display_width(self, frame: av.VideoFrame) -> int:
        """Return the width with square pixels. The container's ratio overrides the bitstream's, which may change."""
        aspect_ratio = self._container_aspect_ratio or self._stream.codec_context.sample_aspect_ratio or 1
        width = max(1, round(frame.width * _to_fraction(aspect_ratio)))
        if width * frame.height > MAX_PIXELS:
            raise InputError(
                f"{self._footage.name}: sample aspect ratio {aspect_ratio} gives frames of {width}x{frame.height}, "
                f"more than {MAX_PIXELS:,} pixels"
            )
        return width


def _to_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)
