"""Runs requests in threads, ahead of the code that uses their answers."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar

MAX_THREADS = 32
MAX_WAITING = 256
_QUICK_LOCAL_BYTES = 2**18
_LOCAL_AHEAD_BYTES = 2**21
Item = TypeVar("Item")
Result = TypeVar("Result")


class Fetch(NamedTuple):
    call: Callable[[], Any]
    nbytes: int = 0
    """The memory that its result takes."""
    is_local: bool = True


def read_ahead(
    fetches: Iterable[Fetch], limit_bytes: Callable[[], float]
) -> Generator[Any, None, None]:
    """Their results, in order. Those that have started, with the last one given, fit the limit."""
    fetches, started, held_bytes = iter(fetches), deque[tuple[Callable[[], Any], int]](), 0
    threads = ThreadPoolExecutor(MAX_THREADS, "cumulon-read")
    try:
        upcoming = next(fetches, None)
        while upcoming or started:
            while upcoming and len(started) < MAX_WAITING:
                if started and not _has_room(upcoming, held_bytes, limit_bytes()):
                    break
                started.append((_start(upcoming, threads), upcoming.nbytes))
                held_bytes += upcoming.nbytes
                upcoming = next(fetches, None)
            held_bytes -= started[0][1]
            yield started.popleft()[0]()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _has_room(fetch: Fetch, held_bytes: int, limit_bytes: float) -> bool:
    if fetch.is_local and fetch.nbytes:
        # A disk answers soon, and memory that is used again is quicker than fresh memory.
        limit_bytes = min(limit_bytes, max(2 * fetch.nbytes, _LOCAL_AHEAD_BYTES))
    return held_bytes + fetch.nbytes <= limit_bytes


def _start(fetch: Fetch, threads: ThreadPoolExecutor) -> Callable[[], Any]:
    if fetch.is_local and fetch.nbytes <= _QUICK_LOCAL_BYTES:
        # It takes less time than handing it to a thread would.
        return fetch.call
    # The context holds the caller's traffic meter.
    return threads.submit(copy_context().run, fetch.call).result


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], is_local: bool, at_once: int = 16
) -> Iterator[Result]:
    """`map`, for a function that waits for a small request or two unless its file is local."""
    if is_local:
        return map(function, items)
    return read_ahead((Fetch(partial(function, item), 1, False) for item in items), lambda: at_once)
