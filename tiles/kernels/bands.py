"""Kernels on whole rows of a narrow matrix, a cache-sized strip at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.memory_limit import require_bytes
from cumulon.tiles.sparse import AnyTile, as_csr, as_dense, is_sparse, tile_bytes, with_values

BAND_ROWS = 2**15
"""A vector with a number for each of so many rows stays in the cache."""
STRIP_ELEMENTS, SPARSE_STRIP_ELEMENTS = 2**17, 2**19
"""A call of SciPy costs more than one of NumPy, so sparse strips are larger."""
BATCH_ROWS, MAX_UNPACKED_TERMS = 128, 10**6
"""OpenBLAS multiplies small matrices in place, without first copying them to its own layout."""
MIN_LONG_ROW = 32
"""On shorter rows, NumPy spends more on each row than on its elements."""


@dataclass(frozen=True)
class Band:
    """Consecutive rows of a matrix, less `shift`. They are given out in float64."""

    pieces: Sequence[AnyTile]
    """Side by side: dense arrays, or one CSR array."""
    start: int
    """The number of its first row in the matrix."""
    shift: Tile | None = None

    def __len__(self) -> int:
        return int(self.pieces[0].shape[0])

    @property
    def columns(self) -> int:
        return sum(piece.shape[1] for piece in self.pieces)

    def minus(self, shift: Tile) -> "Band":
        """A sparse band gains entries only in the columns where `shift` is not zero."""
        return replace(self, shift=shift if shift.any() else None)

    def __getitem__(self, rows: slice | Tile) -> AnyTile:
        """It may be a view of a tile, so do not write to it."""
        parts = [_rows_of(piece, rows) for piece in self.pieces]
        block = (np.hstack(parts) if len(parts) > 1 else parts[0]).astype(float, copy=False)
        if self.shift is None:
            return block
        if is_sparse(block):
            return block - as_csr(np.ones((block.shape[0], 1))) @ as_csr(self.shift[None])
        return block - self.shift

    def part(self, rows: slice) -> "Band":
        pieces = [_rows_of(piece, rows) for piece in self.pieces]
        return replace(self, pieces=pieces, start=self.start + rows.start)

    def values(self) -> AnyTile:
        """In their own dtype, and without the shift. It may be a view of a tile."""
        return np.hstack(self.pieces) if len(self.pieces) > 1 else self.pieces[0]

    def strips(
        self, width: int, chosen: Tile | None = None, min_rows: int = BATCH_ROWS
    ) -> Iterator[tuple[slice | Tile, AnyTile]]:
        """All rows, or the `chosen` ones, with their places in the band. Each strip leaves room in
        the cache for `width` more columns."""
        if is_sparse(self.pieces[0]):
            shifted = 0 if self.shift is None else int(np.count_nonzero(self.shift))
            height = SPARSE_STRIP_ELEMENTS // (
                1 + width + shifted + self.pieces[0].nnz // len(self)
            )
        else:
            height = STRIP_ELEMENTS // (self.columns + width) // BATCH_ROWS * BATCH_ROWS
        height, count = max(height, min_rows), len(self if chosen is None else chosen)
        for start in range(0, count, height):
            span = slice(start, min(start + height, count))
            rows = span if chosen is None else chosen[span]
            yield rows, self[rows]


def bands_of(tiles: Sequence[AnyTile], start: int) -> Iterator[Band]:
    """From one row of tiles, whose first row has the number `start`."""
    if any(map(is_sparse, tiles)):
        from scipy.sparse import hstack

        require_bytes(2 * sum(map(tile_bytes, tiles)))
        tiles = [hstack([*map(as_csr, tiles)], "csr") if tiles[1:] else tiles[0].tocsr()]
    rows = tiles[0].shape[0]
    for at in range(0, rows, BAND_ROWS):
        span = slice(at, at + BAND_ROWS)
        pieces = tiles if rows <= BAND_ROWS else [_rows_of(tile, span) for tile in tiles]
        yield Band(pieces, start + at)


def _rows_of(piece: AnyTile, rows: slice | Tile) -> AnyTile:
    if not (is_sparse(piece) and isinstance(rows, slice)):
        return piece[rows]
    # SciPy's own slicing tests the column of each entry.
    start, stop, _ = rows.indices(piece.shape[0])
    ends = piece.indptr[start : stop + 1]
    arrays = piece.data[ends[0] : ends[-1]], piece.indices[ends[0] : ends[-1]], ends - ends[0]
    return type(piece)(arrays, shape=(stop - start, piece.shape[1]))


def thin_product(strip: AnyTile, thin: Tile) -> Tile:
    """`strip @ thin`, for a `thin` in C order."""
    rows, columns = strip.shape
    if not _gains_by_batches(strip, thin.shape[1]):
        return np.asarray(strip @ thin)
    return np.asarray(strip.reshape(-1, BATCH_ROWS, columns) @ thin).reshape(rows, -1)


def transposed_thin_product(strip: AnyTile, thin: Tile) -> Tile:
    """`strip.T @ thin`, for a `thin` in C order."""
    if not _gains_by_batches(strip, thin.shape[1]):
        return np.asarray(strip.T @ thin)
    left, right = (each.reshape(-1, BATCH_ROWS, each.shape[1]) for each in (thin, strip))
    return np.asarray((left.mT @ right).sum(axis=0).T)


def _gains_by_batches(strip: AnyTile, width: int) -> bool:
    rows, terms = strip.shape[0], strip.shape[1] * width
    is_even = not (is_sparse(strip) or rows % BATCH_ROWS)
    return is_even and BATCH_ROWS * terms <= MAX_UNPACKED_TERMS < rows * terms


def squared_lengths(strip: AnyTile, axis: int) -> Tile:
    """The sums of squares along an axis."""
    if is_sparse(strip):
        squares = with_values(strip, strip.data**2)
    elif strip.shape[1] < MIN_LONG_ROW:
        squares = strip * strip
    else:
        return np.asarray(np.vecdot(strip, strip) if axis else np.einsum("ij,ij->j", strip, strip))
    ones = np.ones(strip.shape[axis])
    return np.asarray(squares @ ones if axis else ones @ squares)


def scaled_rows(strip: AnyTile, scales: Tile) -> AnyTile:
    if is_sparse(strip):
        return with_values(strip, strip.data * scales.repeat(np.diff(strip.indptr)))
    return strip * scales[:, None]


def add_gram(total: Tile, strip: AnyTile, extra: Tile) -> None:
    """Adds Z.T @ Z, where Z is `strip` with the dense columns `extra` on its right."""
    columns = strip.shape[1]
    total[:columns, :columns] += as_dense(strip.T @ strip)
    total[columns:, :columns] += (beside := extra.T @ strip)
    total[:columns, columns:] += beside.T
    total[columns:, columns:] += extra.T @ extra


def add_gram_times(total: Tile, strip: AnyTile, extra: Tile, right: Tile) -> None:
    """Adds Z.T @ (Z @ right), in that order."""
    columns = strip.shape[1]
    images = strip @ right[:columns] + extra @ right[columns:]
    total[:columns] += strip.T @ images
    total[columns:] += extra.T @ images


class SumsByLabel:
    """Adds each row to the row of `total` that its label names. Nothing checks the labels."""

    def __init__(self, total: Tile) -> None:
        self.total = total
        self._members: AnyTile = None

    def add(self, strip: AnyTile, labels: Tile) -> None:
        from scipy.sparse import csc_array

        total, (rows, columns) = self.total, strip.shape
        if is_sparse(strip):
            places = labels.repeat(np.diff(strip.indptr)) * columns + strip.indices
            total += np.bincount(places, strip.data, total.size).reshape(total.shape)
            return
        # Making the array takes about as long as its product.
        if self._members is None or self._members.shape[1] != rows:
            ones = np.ones(rows), np.zeros(rows, np.intp), np.arange(rows + 1)
            self._members = csc_array(ones, (len(total), rows))
        self._members.indices[:] = labels
        total += self._members @ strip
