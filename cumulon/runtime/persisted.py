"""A matrix that stays on a cluster's primary store between runs."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from cumulon.runtime.cluster import Cluster
from cumulon.tiles.errors import BadValueError, RunError
from cumulon.tiles.grid import Grid, Index, Region, Tile

LOST_FOR_GOOD = "every copy of a tile of a persisted matrix was lost; persist it again"


@dataclass(frozen=True, eq=False)
class Persisted:
    """A source that only nodes can read. It travels to them, so it does not hold its cluster."""

    run: str
    matrix: int
    grid: Grid
    holders: dict[Index, tuple[str, ...]]
    """Of each tile: its node, and those of further copies. Runs add the copies that they make."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    density: float | None
    on_driver: ClassVar[bool] = False

    def read(self, region: Region) -> Tile:
        raise BadValueError("a persisted matrix can be read only on its cluster")

    def identity(self) -> str:
        return self.run

    def holder_near(self, region: Region) -> str:
        return self.holders[next(iter(self.tiles_in(region)), (0, 0))][0]

    def tiles_in(self, region: Region) -> list[Index]:
        return [overlap.tile for overlap in self.grid.overlaps(region)]

    def is_whole_on(self, living: Container[str]) -> bool:
        return all(any(node in living for node in nodes) for nodes in self.holders.values())

    def on(self, living: Container[str]) -> "Persisted":
        if not self.is_whole_on(living):
            raise RunError(LOST_FOR_GOOD)
        holders = {at: tuple(n for n in nodes if n in living) for at, nodes in self.holders.items()}
        return replace(self, holders=holders)


HOMES: WeakKeyDictionary[Persisted, Cluster] = WeakKeyDictionary()
"""On the driver: the cluster of each matrix that is persisted now."""
