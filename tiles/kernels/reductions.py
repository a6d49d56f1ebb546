"""Kernels that reduce each column of a tile to one value."""

from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.exact_sums import ExactSum
from cumulon.tiles.kernels.integers import require_fit
from cumulon.tiles.kernels.products import Total
from cumulon.tiles.sparse import AnyTile, entry_rows, is_sparse


def fold_columns(
    ufunc: np.ufunc, total: Total | None, tile: AnyTile, dtype: np.dtype[Any]
) -> Total:
    """The row `total`, joined with the tile's reduced columns."""
    if ufunc is not np.add or dtype.kind not in "iu":
        row = reduce_columns(ufunc, tile, dtype)[None]
        return row if total is None else ufunc(total, row)
    if not np.can_cast(tile.dtype, dtype):
        require_fit(tile, dtype)
        tile = tile.astype(dtype)
    total = total or ExactSum(dtype)
    if tile.dtype.itemsize <= 4:
        # Fewer than 2**31 such terms fit int64, so their sizes need no check.
        total.add(_column_sums(tile, np.dtype(np.int64)))
    else:
        total.add_terms(_column_sums, [tile], int(tile.shape[0]))
    return total


def _column_sums(tile: AnyTile, dtype: np.dtype[Any]) -> Tile:
    return reduce_columns(np.add, tile, dtype)[None]


def reduce_columns(ufunc: np.ufunc, tile: AnyTile, dtype: np.dtype[Any]) -> Tile:
    if not is_sparse(tile):
        reduced: Tile = ufunc.reduce(tile, axis=0, dtype=dtype)
        return reduced
    if not tile.nnz:
        return np.zeros(tile.shape[1], dtype)
    lines = tile.T.tocsr()
    counts = np.diff(lines.indptr)
    reduced = np.zeros(len(counts), dtype)
    reduced[counts > 0] = ufunc.reduceat(lines.data.astype(dtype), lines.indptr[:-1][counts > 0])
    ufunc(reduced, dtype.type(0), out=reduced, where=counts < tile.shape[0])
    return reduced


def locate_extremes(ufunc: np.ufunc, tile: AnyTile) -> tuple[Tile, Tile]:
    """Each column's maximum or minimum and its first row. NaN wins, as in NumPy."""
    if not is_sparse(tile):
        rows = tile.argmax(axis=0) if ufunc is np.maximum else tile.argmin(axis=0)
        return tile[rows, np.arange(len(rows))], rows
    best = reduce_columns(ufunc, tile, tile.dtype)
    lines = tile.T.tocsr()
    line = entry_rows(lines)
    # An extreme of zero is the first absent entry, which follows the unbroken run from row 0.
    unbroken = lines.indices == np.arange(lines.nnz) - lines.indptr[line]
    rows = np.where(best == 0, np.bincount(line[unbroken], minlength=len(best)), tile.shape[0])
    wins = (lines.data == best[line]) | (lines.data != lines.data)
    np.minimum.at(rows, line[wins], lines.indices[wins])
    return best, rows
