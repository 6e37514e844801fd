"""Demuxing and decoding a video stream's packets, and detecting packet loss and truncation from them."""

from collections.abc import Iterator

import av
from av.container import InputContainer

from exporter.data.frame_conversion import COLOR_MATRICES
from exporter.data.frames import Footage
from exporter.data.replay import PacketHistory

_DURATION_ONLY_FORMATS, _DURATION_TOLERANCE_SECONDS = ("matroska", "flv", "mxf"), 0.25
"""These formats declare no frame count, only the duration of their longest track, which codec delays make inexact."""
_TS_PACKET_SIZES = (188, 192, 204)
_MAX_DECODER_DELAY = 32
"""In packets: frame reordering and decoder threads together."""


class PacketDecoder:
    """Decodes `stream` once, and counts undecodable packets in `footage.damaged`."""

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, footage: Footage, history: PacketHistory | None
    ) -> None:
        self._container, self._stream, self._footage, self._history = container, stream, footage, history
        self._packet_count, self._video_end_time, self._container_end_time = 0, 0.0, 0.0
        self._repeated_timestamps: set[int | None] = set()
        self._last_corrupt_packet: int | None = None
        self._last_position: int | None = None

    @property
    def has_recent_packet_loss(self) -> bool:
        """Whether a corrupt packet is recent enough to have affected the current frame."""
        last_corrupt = self._last_corrupt_packet
        return last_corrupt is not None and self._packet_count - last_corrupt <= _MAX_DECODER_DELAY

    def decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames in presentation order, except those whose packets were already in `history`."""
        for frame in self._demux_and_decode():
            if frame.pts in self._repeated_timestamps:
                self._repeated_timestamps.remove(frame.pts)
            else:
                yield frame

    def has_ended_early(self) -> bool:
        """Return whether the packets ended before the container's declared length, or inside an MPEG-TS packet."""
        stream, container, period = self._stream, self._container, float(1 / self._footage.rate)
        if container.format.name.startswith(_DURATION_ONLY_FORMATS):
            return self._container_end_time < (container.duration or 0) / av.time_base - _DURATION_TOLERANCE_SECONDS
        if container.format.name == "mpegts" and self._last_position and (file_size := container.size or 0) > 0:
            return all((file_size - self._last_position) % size for size in _TS_PACKET_SIZES)
        ticks = stream.frames if container.format.name == "avi" else (stream.start_time or 0) + (stream.duration or 0)
        declared_end_time = ticks * (stream.time_base or 0)
        # An edit list or repeated frames also give fewer packets than declared, but not a shorter duration.
        return self._packet_count < stream.frames and self._video_end_time < declared_end_time - period / 2

    def _demux_and_decode(self) -> Iterator[av.VideoFrame]:
        # A corrupt packet is decoded only once another follows it: with decoder threads, the error from a truncated
        # last packet would also discard earlier frames.
        deferred_packet = None
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                timestamp = packet.dts if packet.pts is None else packet.pts
                end_time = float(((timestamp or 0) + (packet.duration or 0)) * (packet.time_base or 0))
                self._container_end_time = max(self._container_end_time, end_time)
                if packet.stream_index != self._stream.index:
                    continue
                self._record_packet(packet, end_time)
                if deferred_packet is not None:
                    yield from self._decode_packet(deferred_packet)
                deferred_packet = packet if packet.is_corrupt else None
                if deferred_packet is None:
                    yield from self._decode_packet(packet)
        except av.FFmpegError:
            yield from self._decode_packet(None)
            raise
        if deferred_packet is not None:
            self._footage.damaged += 1
        yield from self._decode_packet(None)

    def _record_packet(self, packet: "av.Packet[av.stream.Stream]", end_time: float) -> None:
        self._packet_count += 1
        self._video_end_time = max(self._video_end_time, end_time)
        self._last_position = packet.pos or self._last_position
        if packet.is_corrupt:
            self._last_corrupt_packet = self._packet_count
        if self._history and self._history.record_packet(packet):
            self._repeated_timestamps.add(packet.pts)

    def _decode_packet(self, packet: "av.Packet[av.stream.Stream] | None") -> list[av.VideoFrame]:
        """Decode `packet`, or flush the decoder if it is None."""
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._footage.damaged += 1
            return []
        for frame in frames:
            frame.time_base = self._stream.time_base or frame.time_base
            frame.colorspace = COLOR_MATRICES.get(frame.colorspace, frame.colorspace)
        return frames
