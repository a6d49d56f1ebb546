"""A matrix that stays on a cluster's primary store between runs."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cumulon.runtime.cluster import Cluster
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.grid import Cuts, Grid, Region, Tile
from cumulon.tiles.store import WHOLE, TileKey


class Piece(NamedTuple):
    """The overlap of a stored tile with a wanted region, as seen from each."""

    key: TileKey
    holder: str
    of_tile: Region
    of_region: Region


@dataclass(frozen=True, eq=False)
class Persisted:
    """A source that only nodes can read. It travels to them, so it does not hold its cluster."""

    run: str
    matrix: int
    grid: Grid
    holders: dict[tuple[int, int], str]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    density: float | None = None
    on_driver: ClassVar[bool] = False

    def read(self, region: Region) -> Tile:
        raise BadValueError("a persisted matrix can be read only on its cluster")

    def pieces(self, region: Region) -> list[Piece]:
        return [
            Piece(
                TileKey(self.matrix, WHOLE, row, column),
                self.holders[row, column],
                (tile_rows, tile_columns),
                (rows, columns),
            )
            for row, tile_rows, rows in _overlaps(self.grid.rows, region[0])
            for column, tile_columns, columns in _overlaps(self.grid.columns, region[1])
        ]


HOMES: WeakKeyDictionary[Persisted, Cluster] = WeakKeyDictionary()
"""On the driver: the cluster of each matrix that is persisted now."""


def _overlaps(cuts: Cuts, wanted: slice) -> list[tuple[int, slice, slice]]:
    if wanted.start == wanted.stop:
        return [(0, wanted, wanted)]
    found = []
    for index in range(bisect_right(cuts, wanted.start) - 1, bisect_left(cuts, wanted.stop)):
        start, stop = max(cuts[index], wanted.start), min(cuts[index + 1], wanted.stop)
        in_tile = slice(start - cuts[index], stop - cuts[index])
        found.append((index, in_tile, slice(start - wanted.start, stop - wanted.start)))
    return found
