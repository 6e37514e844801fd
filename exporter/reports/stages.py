"""The sections of a report, as plain data."""

import math
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["passed", "failed", "inconclusive", "not run"]
Cell = str | int | float


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float
    """The maximum `value` that passes."""
    required_images: int | None = None
    """Set if `value` exceeds `limit` by no more than sampling error: the image count that would decide."""

    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # False for NaN

    @property
    def failed(self) -> bool:
        return not self.passed and self.required_images is None

    def __str__(self) -> str:
        text = f"{self.name}: {self.value:.3g}, limit {self.limit:.3g}"
        if self.required_images is None:
            return text
        return f"{text}; within sampling error, about {self.required_images:,} images are needed"


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[Cell, ...]]


@dataclass(frozen=True)
class Stage:
    name: str
    summary: str
    checks: list[Check] = field(default_factory=list)
    """Empty if the stage was not run; the summary then says why."""
    findings: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    responsive: bool = True
    """False if the outputs were saturated on both sides, so that its checks could not detect a wrong score."""

    def __post_init__(self) -> None:
        """Remove the checks that have no limit, unless their value is NaN."""
        self.checks[:] = [check for check in self.checks if check.limit < math.inf or not check.passed]

    @property
    def status(self) -> Status:
        if not self.checks:
            return "not run"
        if any(check.failed for check in self.checks):
            return "failed"
        return "passed" if self.responsive and all(check.passed for check in self.checks) else "inconclusive"

    @property
    def problems(self) -> list[str]:
        return [str(check) for check in self.checks if not check.passed]
