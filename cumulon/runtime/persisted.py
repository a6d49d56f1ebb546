"""A matrix that stays on a cluster's primary store between runs."""

from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from cumulon.runtime.cluster import Cluster
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.grid import Grid, Region, Tile


@dataclass(frozen=True, eq=False)
class Persisted:
    """A source that only nodes can read. It travels to them, so it does not hold its cluster."""

    run: str
    matrix: int
    grid: Grid
    holders: dict[tuple[int, int], str]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    density: float | None
    on_driver: ClassVar[bool] = False

    def read(self, region: Region) -> Tile:
        raise BadValueError("a persisted matrix can be read only on its cluster")

    def holder_near(self, region: Region) -> str:
        return self.holders[next((overlap.tile for overlap in self.grid.overlaps(region)), (0, 0))]


HOMES: WeakKeyDictionary[Persisted, Cluster] = WeakKeyDictionary()
"""On the driver: the cluster of each matrix that is persisted now."""
