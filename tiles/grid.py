"""Where matrices are cut into tiles."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.caching import cached_property
from cumulon.tiles.pickled_once import PickledOnce

Shape = tuple[int, int]
Index = tuple[int, int]
"""A tile's row and column in its grid."""
Tile = NDArray[Any]
Region = tuple[slice, slice]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Cuts = tuple[int, ...]
"""The boundaries along one axis, from 0 to its length. An empty axis has one empty tile."""


class Overlap(NamedTuple):
    """The part that a tile and a region have in common, in the coordinates of each."""

    tile: Index
    of_tile: Region
    of_region: Region


class Grid(NamedTuple):
    rows: Cuts
    columns: Cuts

    @property
    def counts(self) -> Shape:
        return len(self.rows) - 1, len(self.columns) - 1

    def region(self, row: int, column: int) -> Region:
        return slice(*self.rows[row : row + 2]), slice(*self.columns[column : column + 2])

    @property
    def shape(self) -> Shape:
        return self.rows[-1], self.columns[-1]

    def overlaps(self, region: Region) -> list[Overlap]:
        across = axis_overlaps(self.columns, region[1])
        return [
            Overlap((row, column), (tile_rows, tile_columns), (rows, columns))
            for row, tile_rows, rows in axis_overlaps(self.rows, region[0])
            for column, tile_columns, columns in across
        ]


@dataclass(frozen=True)
class Tiling(PickledOnce):
    """The cuts for each axis length of a program.

    Axes of one length are cut alike, so operands always line up, transposed or not.
    """

    cuts: dict[int, Cuts]

    def __hash__(self) -> int:
        return sum(map(len, self.cuts.values()))

    @classmethod
    def fixed(cls, lengths: Iterable[int], edge: int) -> "Tiling":
        """Tiles of exactly `edge`, with the remainder last."""
        return cls({n: (0, *range(edge, n, edge), n) for n in lengths})

    @classmethod
    def balanced(cls, lengths: Iterable[int], edge: int) -> "Tiling":
        """Equal tiles of at most `edge`: one, or an even number, which nodes share more evenly."""
        return cls({n: even_cuts(n, 1 if n <= edge else 2 * -(-n // (2 * edge))) for n in lengths})

    def count(self, length: int) -> int:
        return len(self.cuts[length]) - 1 if length > 1 else 1

    def edge(self, length: int) -> int:
        """The longest tile along an axis of this length."""
        return self._edges[length]

    @cached_property
    def _edges(self) -> dict[int, int]:
        return {length: _longest_piece(cuts) for length, cuts in self.cuts.items()}

    def grid(self, shape: Shape) -> Grid:
        return Grid(self.cuts[shape[0]], self.cuts[shape[1]])


@lru_cache(1024)
def even_cuts(length: int, pieces: int) -> Cuts:
    return tuple((np.arange(pieces + 1) * length // pieces).tolist())


def _longest_piece(cuts: Cuts) -> int:
    length, pieces = cuts[-1], len(cuts) - 1
    # Most cuts are even, and an axis can have a million of them.
    return -(-length // pieces) if cuts == even_cuts(length, pieces) else int(np.diff(cuts).max())


def overlapping(cuts: Any, wanted: slice) -> range:
    """The numbers of the pieces between `cuts` that `wanted` reaches."""
    first = bisect_right(cuts, wanted.start, lo=1) - 1
    return range(first, bisect_left(cuts, wanted.stop, hi=len(cuts) - 1))


def axis_overlaps(cuts: Sequence[int], wanted: slice) -> list[tuple[int, slice, slice]]:
    """For each piece that has some of `wanted`: its number, and the common part, counted from the
    start of the piece and from the start of `wanted`."""
    found = []
    for index in overlapping(cuts, wanted):
        start, stop = max(cuts[index], wanted.start), min(cuts[index + 1], wanted.stop)
        if start < stop:
            in_piece = slice(start - cuts[index], stop - cuts[index])
            found.append((index, in_piece, slice(start - wanted.start, stop - wanted.start)))
    return found


def region_shape(region: Region) -> Shape:
    rows, columns = region
    return rows.stop - rows.start, columns.stop - columns.start
