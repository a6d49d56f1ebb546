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
Item = TypeVar("Item")
Result = TypeVar("Result")


class Fetch(NamedTuple):
    call: Callable[[], Any]
    nbytes: int = 0
    """The memory that its result takes."""
    is_local: bool = True


def read_ahead(fetches: Iterable[Fetch], limit_bytes: float) -> Generator[Any, None, None]:
    """Their results, in order. Those that have started, with the last one given, fit the limit."""
    fetches, started, held_bytes = iter(fetches), deque[tuple[Callable[[], Any], int]](), 0
    threads = ThreadPoolExecutor(MAX_THREADS, "cumulon-read")
    try:
        upcoming = next(fetches, None)
        while upcoming or started:
            while upcoming and len(started) < MAX_WAITING:
                if started and held_bytes + upcoming.nbytes > limit_bytes:
                    break
                call, nbytes, is_local = upcoming
                # A small read of a disk takes less time than handing it to a thread.
                if not is_local or nbytes > _QUICK_LOCAL_BYTES:
                    # The context holds the caller's traffic meter.
                    call = threads.submit(copy_context().run, call).result
                started.append((call, nbytes))
                held_bytes += nbytes
                del call
                upcoming = next(fetches, None)
            held_bytes -= started[0][1]
            yield started.popleft()[0]()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], is_local: bool, at_once: int = 16
) -> Iterator[Result]:
    """`map`, for a function that waits for a small request or two unless its file is local."""
    if is_local:
        return map(function, items)
    return read_ahead((Fetch(partial(function, item), 1, False) for item in items), at_once)
