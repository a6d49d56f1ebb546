"""Finds the tiles and the blocks that positions lie in."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cumulon.tiles.grid import Grid, Index, Shape, Tile, region_shape
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, region_of

MAX_BLOCKS = 8
MAX_JOINED_LENGTH = 2**20
"""So much of a vector is held as one block, which spares sorting positions by their tiles."""
POSITION_OPERATIONS = 50
"""Scalar operations to sort one position into its tile, and to reach its element."""


class Blocks:
    """A task's tiles, joined into a few tall blocks. Work for each pair of a tile that it reads and
    one that it makes would be quadratic. Cutting a block up again takes that block's memory."""

    def __init__(self, grid: Grid, wanted: Sequence[Index]) -> None:
        bands = [i for i, _ in wanted]
        first, stop = min(bands), max(bands) + 1
        step = -(-(stop - first) // MAX_BLOCKS)
        if grid.shape[1] == 1 and grid.rows[stop] - grid.rows[first] <= MAX_JOINED_LENGTH:
            step = stop - first
        self._starts = sorted({0, *range(first, stop, step), stop, grid.counts[0]})
        self._tile_grid = grid
        self.grid = Grid(tuple(grid.rows[i] for i in self._starts), grid.columns)
        self.tiles: defaultdict[Index, list[int]] = defaultdict(list)
        """For each block, its wanted rows of tiles."""
        for i, j in wanted:
            self.tiles[self.place(i)[0], j].append(i)

    def shape(self, block: Index) -> Shape:
        return region_shape(self.grid.region(*block))

    def place(self, i: int) -> tuple[int, slice]:
        """The row of blocks that has that row of tiles, and where."""
        number, cuts = bisect_right(self._starts, i) - 1, self._tile_grid.rows
        return number, slice(cuts[i] - self.grid.rows[number], cuts[i + 1] - self.grid.rows[number])

    def cut(self, at: Index, block: AnyTile) -> Iterator[tuple[Index, AnyTile]]:
        for i in self.tiles[at]:
            rows = self.place(i)[1]
            if rows == slice(0, block.shape[0]):
                yield (i, at[1]), block
            else:
                yield (i, at[1]), hold(region_of(block, (rows, slice(0, block.shape[1]))).copy())


class Places:
    """Sorts positions by their tiles. Those outside the matrix are left out."""

    def __init__(self, grid: Grid, wanted: Sequence[Index] | None = None) -> None:
        """`wanted` leaves out the other tiles too."""
        self._rows, self._columns = np.array(grid.rows), np.array(grid.columns)
        self._wanted = np.full(grid.counts, wanted is None)
        for at in wanted or ():
            self._wanted[at] = True
        self._bands = np.flatnonzero(self._wanted.any(axis=1))

    def of_rows(self, rows: Tile) -> Iterator[tuple[int, Tile, Tile]]:
        """For each row of tiles: which of the positions lie in it, in order, and where."""
        bands = self._bands
        inside = _between(rows, self._rows[bands[0]], self._rows[bands[-1] + 1])
        if len(bands) == 1:
            groups = [(int(bands[0]), inside)]
        else:
            groups = _grouped(_tiles(self._rows, rows[inside]), inside)
        return ((k, which, rows[which] - self._rows[k]) for k, which in groups)

    def of_elements(self, flat: Tile) -> Iterator[tuple[Index, Tile, Tile, Tile]]:
        """The same for each tile, from positions that are counted row after row."""
        height, width = int(self._rows[-1]), int(self._columns[-1])
        if width == 1:
            yield from (((k, 0), at, rows, 0 * rows) for k, at, rows in self.of_rows(flat))
            return
        inside = _between(flat, 0, height * width)
        rows, columns = np.divmod(flat[inside], width)
        across = self._wanted.shape[1]
        numbers = _tiles(self._rows, rows) * across + _tiles(self._columns, columns)
        kept = np.flatnonzero(self._wanted.reshape(-1)[numbers])
        for number, at in _grouped(numbers[kept], kept):
            k, j = divmod(number, across)
            yield (k, j), inside[at], rows[at] - self._rows[k], columns[at] - self._columns[j]


def _between(positions: Tile, start: int, stop: int) -> Tile:
    return np.flatnonzero((positions >= start) & (positions < stop))


def _tiles(cuts: Tile, positions: Tile) -> Tile:
    return cuts[1:].searchsorted(positions, "right")


def _grouped(keys: Tile, items: Tile) -> list[tuple[int, Tile]]:
    if not len(keys):
        return []
    # NumPy sorts 16-bit keys in linear time.
    order = keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    firsts = keys[np.concat([[0], starts])].tolist()
    return list(zip(firsts, np.split(items[order], starts), strict=True))
