"""Counts the tiles that one task holds, and stops the task before they outgrow its memory.

The size of a sparse tile depends on the data, so no estimate can promise that a task fits. Kernels
say here what they keep, and what they are about to allocate. Outside `memory_limit`, that is free.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.sparse import AnyTile, tile_bytes


class OverLimitError(TooLargeError):
    """The task would pass its memory limit. Fewer or smaller tiles may fit."""


class _Budget:
    def __init__(self, limit_bytes: float) -> None:
        self.spare_bytes = limit_bytes
        self.held: dict[int, tuple[weakref.ref[object], int]] = {}

    def release(self, key: int) -> None:
        self.spare_bytes += self.held.pop(key, (None, 0))[1]


_BUDGET: ContextVar[_Budget | None] = ContextVar("the task's memory", default=None)


@contextmanager
def memory_limit(limit_bytes: float) -> Iterator[None]:
    """Within it, this thread's kernels raise `OverLimitError` instead of passing the limit."""
    token = _BUDGET.set(budget := _Budget(limit_bytes))
    try:
        yield
    finally:
        _BUDGET.reset(token)
        budget.held.clear()


def spare_bytes() -> float:
    return budget.spare_bytes if (budget := _BUDGET.get()) else math.inf


def require_bytes(nbytes: float) -> None:
    """Call it before allocating so much, beside all that is held."""
    if nbytes > spare_bytes():
        raise OverLimitError("a task needs more memory than it may use")


def hold(tile: AnyTile, owner: object = None) -> AnyTile:
    """Count a tile for as long as `owner` lives, by default the tile itself. Returns the tile."""
    if budget := _BUDGET.get():
        key, nbytes = id(tile), tile_bytes(tile)
        budget.release(key)
        reference = weakref.ref(tile if owner is None else owner, lambda _: budget.release(key))
        budget.held[key] = reference, nbytes
        budget.spare_bytes -= nbytes
        require_bytes(0)
    return tile


def release_tile(tile: AnyTile) -> AnyTile:
    """Stop counting a tile that leaves the task. Returns the tile."""
    if budget := _BUDGET.get():
        budget.release(id(tile))
    return tile
