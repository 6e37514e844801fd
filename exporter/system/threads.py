"""Working on several items at once, in order and in bounded memory."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")
THREAD_LIMIT_VARIABLE = "YOLO_EXPORT_THREADS"


def get_thread_limit() -> int | None:
    """Return the value of --threads, if a command set one."""
    return int(os.environ[THREAD_LIMIT_VARIABLE]) if os.environ.get(THREAD_LIMIT_VARIABLE) else None


def count_available_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, get_thread_limit() or core_count)


def map_with_prefetch(
    function: Callable[[InputT], OutputT], items: Iterable[InputT], workers: int
) -> Iterator[OutputT]:
    """Like `map`, on threads, never more than a few items per worker ahead of the consumer."""
    pending: deque[Future[OutputT]] = deque()
    pool = ThreadPoolExecutor(workers, "yolo-run")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_on_demand(function: Callable[[InputT], OutputT], items: Iterable[InputT], workers: int) -> Iterator[OutputT]:
    """Like `map_with_prefetch`, but take an item only when a worker is free, and yield each result at once.

    The caller has to end `items` to release the thread that takes them.
    """
    started: queue.SimpleQueue[Future[OutputT] | None] = queue.SimpleQueue()
    free, stopped, pool = threading.Semaphore(workers), threading.Event(), ThreadPoolExecutor(workers, "yolo-run")

    def submit_items() -> None:
        try:
            free.acquire()
            for item in items:
                started.put(pool.submit(function, item))
                free.acquire()
                if stopped.is_set():
                    break
        except Exception as error:
            failed: Future[OutputT] = Future()
            failed.set_exception(error)
            started.put(failed)
        started.put(None)

    threading.Thread(target=submit_items, name="yolo-run feeder", daemon=True).start()
    try:
        while future := started.get():
            result = future.result()
            free.release()
            yield result
    finally:
        stopped.set()
        free.release()
        pool.shutdown(cancel_futures=True)
