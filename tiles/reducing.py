"""Kernels that reduce each column of a tile to one value."""

from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import AnyTile, entry_rows, is_sparse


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
