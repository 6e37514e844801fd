"""Deferring SIGINT and SIGTERM during a write that must complete."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver the first SIGINT or SIGTERM after the block. A second one interrupts it, in case a pipe is blocked."""
    if threading.current_thread() is not threading.main_thread():  # Python runs signal handlers only there
        yield
        return
    received: list[int] = []

    def record_signal(number: int, frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number)]
    handlers = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
