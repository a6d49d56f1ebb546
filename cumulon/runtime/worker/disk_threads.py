"""Threads for the disk I/O that would otherwise block a worker's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

THREADS = 4


class DiskThreads:
    """Their work never waits for the network or for a task, so waiting for it cannot deadlock."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "cumulon-disk")
        self._pending: set[Future[Any]] = set()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._pending.add(future := self._threads.submit(work))
        future.add_done_callback(self._pending.discard)
        return future

    async def call(self, work: Callable[[], T], uses_disk: bool) -> T:
        """Work that stays in memory is done at once, since a thread would only delay it."""
        return await asyncio.wrap_future(self.submit(work)) if uses_disk else work()

    async def drain(self) -> None:
        """Wait for the work that was submitted so far."""
        await asyncio.gather(
            *map(asyncio.wrap_future, self._pending.copy()), return_exceptions=True
        )
