"""Video frames and per-source frame counts. This module does not import PyAV."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from exporter.core.boxes import Image


@dataclass(frozen=True)
class Gap:
    """An interval without frames: a live source was disconnected, or the timestamps jump."""

    next_frame: int
    seconds: float


@dataclass(eq=False)
class Footage:
    """One video or stream. Every frame that was `decoded` is `processed`, `skipped` or `dropped`."""

    name: str
    """The display name, which never contains credentials."""
    path: Path | None = None
    rate: Fraction = Fraction(30)
    declared: int | None = None
    """The frame count in the container's metadata."""
    decoded: int = 0
    processed: int = 0
    skipped: int = 0
    """Frames omitted because of the stride."""
    damaged: int = 0
    """Frames that could not be decoded, or only in part."""
    gaps: list[Gap] = field(default_factory=list)
    problem: str | None = None
    """The reason that frames are missing, or None."""
    stride: int = 1
    """Only every `stride`th frame is read."""

    @property
    def dropped(self) -> int:
        """The number of frames discarded to limit a live source's latency, or because the run was stopped."""
        return self.decoded - self.skipped - self.processed

    def __str__(self) -> str:
        parts = {"skipped by the stride": self.skipped, "dropped": self.dropped, "damaged": self.damaged}
        counts = "".join(f", {count} {label}" for label, count in parts.items() if count)
        return f"{self.name}: {self.processed} of {self.decoded} frames{counts}"


@dataclass(frozen=True, eq=False)
class Frame:
    footage: Footage
    number: int
    """The zero-based index in the source, including skipped and dropped frames."""
    seconds: float
    """The timestamp relative to the first frame."""
    to_image: Callable[[], Image]
    """Returns upright BGR with square pixels. The conversion is deferred, so that it runs in the consumer's thread."""
