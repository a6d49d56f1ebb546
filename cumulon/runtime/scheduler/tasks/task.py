"""A task: work that waits for a node. It gets its routes only when it gets one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cumulon.runtime.protocol import (
    Finished,
    Work,
)
from cumulon.runtime.recovery.inventory import TileSet
from cumulon.tiles.grid import Mask
from cumulon.tiles.store.tile_store import WHOLE, TileKey


class Task(NamedTuple):
    node: str | None
    """None if any node may run it."""
    work_for: Callable[[str], Work]
    writes: Sequence[TileSet] = ()
    near: str | None = None
    """The node that holds most of what it reads."""
    flops: float = 0
    share: float = 1
    """Of a task of the plan. A band of a streamed output is less than one."""
    is_restore: bool = False
    is_batch: bool = False
    """It is sent at once, since other nodes wait for it."""
    region: tuple[str, int] | None = None
    """The output and the number of the region that it writes."""
    job: int = 0
    """The number of the job of which it computes a block."""
    pieces: int = 1
    cut: Callable[[int], Sequence["Task"]] | None = None
    """Gives two tasks, the first with so many of the `pieces`."""
    on_finished: Callable[[str, Finished], None] | None = None
    """Gets the node and its answer."""


def keys_of(matrix: int, tiles: Mask) -> list[TileKey]:
    return [TileKey(matrix, WHOLE, row, column) for row, column in np.argwhere(tiles).tolist()]


def tile_set_of(keys: list[TileKey]) -> TileSet:
    return TileSet(keys[0].matrix, (WHOLE, [key.row for key in keys], [key.column for key in keys]))


def fixed(work: Work) -> Callable[[str], Work]:
    """For work that does not depend on the node that gets it."""
    return lambda _: work
