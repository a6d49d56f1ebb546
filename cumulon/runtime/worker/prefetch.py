"""Fetches a task's tiles ahead of their use, but only as many as its memory can take."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from cumulon.tiles.sparse import AnyTile, tile_bytes

MAX_UNSIZED_READS = 4
"""The most reads in flight, since a sparse tile's size is known only when it has arrived."""

Parts = list[Future[AnyTile]]


@dataclass(eq=False)
class _Read:
    start: Callable[[], Parts]
    parts: Parts | None = None
    nbytes: int = 0
    is_taken: bool = False


class Prefetcher:
    """For one thread. Reads start in the order in which they were added."""

    def __init__(self, limit_bytes: float) -> None:
        self._spare_bytes = limit_bytes
        self._waiting: deque[_Read] = deque()
        self._unsized: list[_Read] = []

    def add(self, start: Callable[[], Parts]) -> Callable[[], Parts]:
        """`start` begins to fetch a tile's parts. The result takes them, and is called once."""
        self._waiting.append(read := _Read(start))
        self._start_more()
        return lambda: self._take(read)

    def _take(self, read: _Read) -> Parts:
        parts, read.parts, read.is_taken = read.parts or read.start(), None, True
        self._spare_bytes += read.nbytes
        self._start_more()
        return parts

    def _start_more(self) -> None:
        while True:
            self._unsized = [read for read in self._unsized if not self._count_if_arrived(read)]
            is_full = self._spare_bytes <= 0 or len(self._unsized) >= MAX_UNSIZED_READS
            if is_full or not self._waiting:
                return
            if not (read := self._waiting.popleft()).is_taken:
                read.parts = read.start()
                self._unsized.append(read)

    def _count_if_arrived(self, read: _Read) -> bool:
        """A failure is raised when the task takes it."""
        parts = read.parts or []
        if not all(part.done() for part in parts):
            return False
        arrived = (part.result() for part in parts if not (part.cancelled() or part.exception()))
        read.nbytes = sum(map(tile_bytes, arrived))
        self._spare_bytes -= read.nbytes
        return True
