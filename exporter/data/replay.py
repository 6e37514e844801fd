"""Recognizing packets that an HTTP server sends again after a reconnection."""

import zlib
from collections import deque

import av

_HISTORY_SIZE = 4096
"""More packets than the three segments with which a live playlist is joined."""

Fingerprint = tuple[int | None, int]


class PacketHistory:
    """Records the first packet of a source and its most recent ones, by timestamp and checksum."""

    def __init__(self) -> None:
        self.has_restarted = False
        """Whether the current connection began with the same packet as the first connection."""
        self.has_overlap = False
        """Whether the current connection repeated packets, in which case none were missed before it."""
        self._first_fingerprint: Fingerprint | None = None
        self._recent_fingerprints: deque[Fingerprint] = deque(maxlen=_HISTORY_SIZE)
        self._previous_fingerprints: set[Fingerprint] = set()
        self._is_new_connection = True

    @property
    def has_overflowed(self) -> bool:
        """Whether the first packets have been evicted, so that `record_packet` cannot recognize them."""
        return self._first_fingerprint not in self._previous_fingerprints

    def start_connection(self) -> None:
        self._previous_fingerprints, self._is_new_connection = set(self._recent_fingerprints), True
        self.has_restarted = self.has_overlap = False

    def record_packet(self, packet: "av.Packet[av.stream.Stream]") -> bool:
        """Return whether an earlier connection delivered `packet`."""
        fingerprint = packet.pts, zlib.crc32(memoryview(packet))
        if self._is_new_connection:
            self.has_restarted, self._is_new_connection = fingerprint == self._first_fingerprint, False
            self._first_fingerprint = self._first_fingerprint or fingerprint
        if fingerprint in self._previous_fingerprints:
            self.has_overlap = True
            return True
        self._recent_fingerprints.append(fingerprint)
        return False
