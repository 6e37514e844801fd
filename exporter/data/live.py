"""Reading cameras and network streams with bounded latency and automatic reconnection."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import av

from exporter.data.connection import Connection, OpenError, open_connection
from exporter.data.frames import Footage, Frame, Gap
from exporter.data.gaps import CONTINUOUS_FORMATS
from exporter.data.replay import PacketHistory
from exporter.data.urls import DEFAULT_RECONNECT_TIMEOUT, get_scheme, redact_credentials
from exporter.data.video import VideoDecoder
from exporter.errors import InputError

_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp")
_READ_TIMEOUT = 5.0
"""The read timeout, after which the source is reconnected."""
_INITIAL_RETRY_DELAY, _MAX_RETRY_DELAY = 0.1, 2.0
_QUEUE_SIZE, _MAX_FRAME_AGE = 8, 0.2
"""Frames arrive in bursts, so the queue holds several. `_MAX_FRAME_AGE` is in seconds."""
_MAX_FRAME_INTERVAL = 0.5
"""In seconds. A longer jump in the timestamps does not postpone the frames after it."""
_logger = logging.getLogger(__name__)


class LiveSource:
    """An iterable of frames. A background thread reads the source, and drops frames if the consumer is too slow.

    Iteration ends on `close`, when an HLS playlist ends, or after `reconnect` seconds without a frame.
    A URL of a recording is read like a file: every frame, once.
    PyAV's errors quote the URL, so they are not propagated.
    """

    def __init__(self, source: str, stride: int = 1, reconnect: float = DEFAULT_RECONNECT_TIMEOUT) -> None:
        self.footage = Footage(redact_credentials(source))
        self._source, self._stride, self._reconnect_timeout = source, stride, reconnect
        if get_scheme(source) not in (None, *_SCHEMES):
            raise InputError(f"{self.footage.name}: the URL scheme must be one of {', '.join(_SCHEMES)}")
        self._queue: deque[tuple[float, Frame]] = deque(maxlen=_QUEUE_SIZE)
        """Frames, each with the time at which it is due."""
        self._history, self._drop_count, self._is_unsized_file = PacketHistory(), 0, False
        self._condition, self._closed = threading.Condition(), threading.Event()
        try:
            connection = open_connection(source, _READ_TIMEOUT)
        except OpenError as error:
            raise InputError(f"{self.footage.name}: cannot be opened ({error})") from None
        self._initial_connection: Connection | None = connection
        self.is_recording = connection.is_file or bool(get_scheme(source) and connection.container.duration)
        try:
            VideoDecoder(connection.container, self.footage)  # raises if there is no decodable video track
        except InputError:
            self.close()
            raise

    def __iter__(self) -> Iterator[Frame]:
        connection = self._take_connection()
        if not self.is_recording:
            if connection:
                threading.Thread(
                    target=self._read_with_reconnection, args=(connection,), name="yolo-run reader", daemon=True
                ).start()
            yield from iter(self._dequeue_frame, None)
            if self._is_unsized_file and self._drop_count:
                self.footage.problem = (
                    f"{self._drop_count} frames were dropped: the server sends this file without a Content-Length, "
                    "so it was read as a live stream. Download it first"
                )
        elif connection:
            with connection.container:
                decoder = VideoDecoder(connection.container, self.footage, connection.hls_client)
                yield from takewhile(lambda _: not self._closed.is_set(), decoder.read_recording(self._stride))

    def close(self) -> None:
        """Stop reading and end the iteration. Thread-safe."""
        with self._condition:
            self._closed.set()
            self._condition.notify_all()
        if connection := self._take_connection():
            connection.container.close()

    def _take_connection(self) -> Connection | None:
        """Return the initial connection to the first caller only. FFmpeg crashes if two threads use one container."""
        with self._condition:
            connection, self._initial_connection = self._initial_connection, None
        return connection

    def _dequeue_frame(self) -> Frame | None:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._closed.is_set())
            while len(self._queue) > 1 and time.monotonic() - self._queue[0][0] > _MAX_FRAME_AGE:
                self._queue.popleft()
                self._drop_count += 1
            self._condition.notify_all()
            return self._queue.popleft()[1] if self._queue else None

    def _enqueue_frame(self, frame: Frame, due_time: float, can_wait: bool) -> None:
        """Add `frame`, dropping the oldest if the queue is full. With `can_wait`, only once that one is stale."""
        with self._condition:
            if can_wait and len(self._queue) == _QUEUE_SIZE:
                timeout = self._queue[0][0] + _MAX_FRAME_AGE - time.monotonic()
                self._condition.wait_for(lambda: len(self._queue) < _QUEUE_SIZE or self._closed.is_set(), timeout)
            self._drop_count += len(self._queue) == _QUEUE_SIZE
            self._queue.append((due_time, frame))
            self._condition.notify_all()

    def _read_with_reconnection(self, connection: Connection) -> None:
        footage, retry_delay = self.footage, _INITIAL_RETRY_DELAY
        arrival_time, seconds = time.monotonic(), 0.0
        try:
            while True:
                previous_count = footage.decoded
                try:
                    with connection.container:
                        arrival_time, seconds = self._read_connection(connection, arrival_time, seconds)
                except InputError:
                    pass  # no video track, as from a camera that is still starting
                if footage.decoded > previous_count and not self._closed.is_set():
                    _logger.warning("%s: connection lost after frame %d", footage.name, footage.decoded - 1)
                    retry_delay = _INITIAL_RETRY_DELAY
                cause = "it sent no frames"
                while True:
                    if self._closed.wait(retry_delay):
                        return
                    if time.monotonic() - arrival_time > self._reconnect_timeout:
                        footage.problem = (
                            f"the connection was lost after {footage.decoded} frames, and was not restored within "
                            f"{self._reconnect_timeout:g} s ({cause})"
                        )
                        return
                    retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY)
                    try:
                        connection = open_connection(self._source, _READ_TIMEOUT)
                        break
                    except OpenError as error:
                        cause = str(error)
        except Exception as error:  # a thread's traceback could show the URL, and a failure must be reported
            footage.problem = f"reading it failed ({type(error).__name__})"
        finally:
            self.close()

    def _read_connection(self, connection: Connection, arrival_time: float, seconds: float) -> tuple[float, float]:
        """Enqueue one connection's frames. Takes and returns the last frame's monotonic arrival time and timestamp."""
        footage, is_resuming, previous_count = self.footage, self.footage.decoded > 0, self.footage.decoded
        previous_damaged_count = footage.damaged
        time_offset, stall_start, stall_end, has_failed, has_timed_out = 0.0, 0.0, 0.0, False, False
        format_name, hls_client = connection.container.format.name, connection.hls_client
        # These arrive seconds at a time, so a frame is due at its timestamp and not on arrival.
        is_buffered = connection.is_http and format_name in CONTINUOUS_FORMATS
        # An MJPEG camera's timestamps restart with each connection, so a still scene would look like a replay.
        history = self._history if connection.is_http and "jpeg" not in format_name else None
        self._history.start_connection()
        decoder, due_time = VideoDecoder(connection.container, footage, hls_client, history), time.monotonic()
        try:
            for frame in decoder.read_frames(1):
                if self._history.has_restarted and self._history.has_overflowed:
                    footage.decoded = previous_count  # this frame repeats the first one
                    break
                now = time.monotonic()
                if is_resuming and self._history.has_overlap:
                    time_offset = seconds + float(1 / footage.rate)
                elif is_resuming:
                    time_offset = seconds + now - arrival_time
                    footage.gaps.append(Gap(frame.number, now - arrival_time))
                    _logger.warning(
                        "%s: reconnected after %.1f s, at frame %d", footage.name, now - arrival_time, frame.number
                    )
                elif now - arrival_time >= _READ_TIMEOUT:
                    stall_start, stall_end = arrival_time, now
                interval = min(time_offset + frame.seconds - seconds, _MAX_FRAME_INTERVAL)
                due_time = max(now, due_time + interval) if is_buffered else now
                arrival_time, seconds, is_resuming = now, time_offset + frame.seconds, False
                if self._closed.is_set():
                    break
                if frame.number % self._stride:
                    footage.skipped += 1
                    continue
                self._enqueue_frame(replace(frame, seconds=seconds), due_time, can_wait=is_buffered)
        except av.FFmpegError as error:  # FFmpeg also raises at the end of a response that has no length
            has_failed, has_timed_out = True, isinstance(error, av.ExitError)
        is_replay = self._history.has_restarted and footage.decoded == previous_count
        if is_replay:
            footage.damaged = previous_damaged_count
        self._is_unsized_file = is_replay and not hls_client and not has_timed_out
        if self._is_unsized_file or (hls_client and hls_client.has_ended and not has_failed):
            footage.problem = decoder.describe_missing_frames()
            self.close()
        # After a read timeout the decoder flushes its buffered frames, which arrived before the stall.
        return stall_start if arrival_time - stall_end < _MAX_FRAME_AGE else arrival_time, seconds
