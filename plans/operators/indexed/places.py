"""Sorts positions by the tiles that they lie in. Those outside the matrix are left out."""

from collections.abc import Iterator

import numpy as np

from cumulon.tiles.grid import Grid, Index, Mask, Tile


class Places:
    def __init__(self, grid: Grid, wanted: Mask | None = None) -> None:
        """`wanted` leaves out the other tiles too."""
        self._rows, self._columns = np.array(grid.rows), np.array(grid.columns)
        self._wanted = np.ones(grid.counts, bool) if wanted is None else wanted

    def of_rows(self, rows: Tile) -> Iterator[tuple[int, Tile, Tile]]:
        """For each row of tiles: which of the positions lie in it, in order, and where."""
        bands = np.flatnonzero(self._wanted.any(axis=1))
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
