"""Kernels that reduce each column of a tile to one value."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.tiles.blocks import CROSSWISE_ELEMENTS, is_column_major
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.exact_sums import ExactSum
from cumulon.tiles.kernels.integers import require_fit
from cumulon.tiles.kernels.mixed_products import mixed_product
from cumulon.tiles.kernels.products import Total
from cumulon.tiles.sparse import AnyTile, entry_rows, is_sparse

SHORT_LINE = 64
"""Along rows in memory of up to this length, NumPy spends more on each row than on its elements."""
JOINED_LINE = 1024
"""The length to which such rows are joined."""
PAIRWISE_LINE = 128
"""Up to this length, NumPy's pairwise sum is a plain one."""
MIN_MEAN_SPARSE_LINE = 16
"""From so many entries in a line, `reduceat` is the fastest. It also adds them in pairs."""


class ColumnFold(NamedTuple):
    ufunc: np.ufunc
    dtype: np.dtype[Any]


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
        return _reduce_dense(ufunc, tile, dtype)
    if not tile.nnz:
        return np.zeros(tile.shape[1], dtype)
    if tile.format == "csc" and tile.nnz >= MIN_MEAN_SPARSE_LINE * tile.shape[1]:
        return _reduce_lines(ufunc, tile.T, dtype)
    if ufunc is np.add and tile.format == "coo":
        return join_at(ufunc, np.zeros(tile.shape[1], dtype), tile.col, tile.data)
    if ufunc is np.add:
        ones = np.ones((1, tile.shape[0]), dtype)
        return mixed_product(ones, tile.astype(dtype, copy=False)).reshape(-1)
    return _fold_entries(ufunc, tile, dtype)


def _reduce_lines(ufunc: np.ufunc, lines: AnyTile, dtype: np.dtype[Any]) -> Tile:
    """Each row of a CSR tile."""
    counts, values = np.diff(lines.indptr), lines.data.astype(dtype, copy=False)
    reduced = np.zeros(len(counts), dtype)
    reduced[counts > 0] = ufunc.reduceat(values, lines.indptr[:-1][counts > 0])
    ufunc(reduced, dtype.type(0), out=reduced, where=counts < lines.shape[1])
    return reduced


def _fold_entries(ufunc: np.ufunc, tile: AnyTile, dtype: np.dtype[Any]) -> Tile:
    """Each column's extreme, without sorting the entries by column."""
    values, (rows, columns) = tile.data.astype(dtype, copy=False), tile.shape
    reduced = np.zeros(columns, dtype)
    if tile.format == "csc":
        places = entry_rows(tile.T)
    else:
        places = tile.col if tile.format == "coo" else tile.indices
    # A column starts from its absent entries, or if it has none from any of its values.
    if _may_have_full_column(tile):
        reduced[places] = values
        reduced[np.bincount(places, minlength=columns) < rows] = 0
    elif ufunc.reduce(values, initial=0) == 0:
        return reduced
    return join_at(ufunc, reduced, places, values)


def join_at(ufunc: np.ufunc, totals: Tile, places: Tile, values: Tile) -> Tile:
    """`ufunc.at`. Its fast loop needs aligned numbers, of a dtype that was never unpickled."""
    values, kind = np.require(values, totals.dtype, "A"), totals.dtype.type
    if kind is np.bool_:
        ufunc, kind = np.maximum if ufunc(False, True) else np.minimum, np.uint8
    ufunc.at(totals.view(kind), places, values.view(kind))
    return totals


def identity_of(name: str, dtype: np.dtype[Any]) -> float:
    """Of the ufunc with that name, or else zero."""
    if name not in ("minimum", "maximum"):
        return name == "multiply"
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if name == "minimum" else np.iinfo(dtype).min
    if dtype.kind == "b":
        return name == "minimum"
    return np.inf if name == "minimum" else -np.inf


def _may_have_full_column(tile: AnyTile) -> bool:
    """A quick test: in most large sparse tiles, some row is empty."""
    if tile.nnz < tile.shape[0]:
        return False
    if tile.format == "coo":
        return bool(np.diff(tile.row).max(initial=0) <= 1) or not tile.has_canonical_format
    return tile.format == "csc" or bool(np.diff(tile.indptr).all())


def _reduce_dense(ufunc: np.ufunc, tile: Tile, dtype: np.dtype[Any]) -> Tile:
    rows, columns = tile.shape
    is_large = tile.size >= 4 * JOINED_LINE
    if is_large and is_column_major(tile):
        if ufunc is np.add and rows <= PAIRWISE_LINE and tile.dtype == dtype == np.float64:
            return np.asarray(np.einsum("ij->j", tile))
        if rows <= SHORT_LINE:
            step = CROSSWISE_ELEMENTS // rows
            parts = (tile[:, start : start + step].copy() for start in range(0, columns, step))
            return np.concat([ufunc.reduce(part, 0, dtype) for part in parts])
    elif is_large and 1 < columns <= SHORT_LINE and tile.flags.c_contiguous:
        joined = JOINED_LINE // columns
        even = rows - rows % joined
        lines = ufunc.reduce(tile[:even].reshape(-1, joined * columns), 0, dtype)
        tile = np.concat([lines.reshape(joined, columns), tile[even:].astype(dtype)])
    reduced: Tile = ufunc.reduce(tile, 0, dtype)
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
