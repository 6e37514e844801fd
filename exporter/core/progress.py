"""The progress callback of long operations."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Takes what is being done, the steps done, and the steps in all where that is known."""


def ignore_progress(description: str, completed: int, total: int | None) -> None:
    """Discard a progress update."""
