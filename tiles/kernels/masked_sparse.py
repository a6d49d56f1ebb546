"""A product of two sparse tiles at a mask's entries, which computes no other entry.

An entry is a row times a column. The shorter of the two is looked up in the longer, so a hub costs
only what its neighbours have, and a graph of m edges takes at most about m ** 1.5 look-ups.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.exact_sums import ExactSum
from cumulon.tiles.kernels.products import Total
from cumulon.tiles.kernels.sparse_products import sparse_sum
from cumulon.tiles.memory_limit import require_bytes
from cumulon.tiles.sparse import AnyTile, from_entries, is_sparse

CHUNK_LOOKUPS = 2**16
ENTRY_BYTES = 64
"""What the kernel holds for each entry of its three tiles."""


class _Lines(NamedTuple):
    """A tile's entries by row. Nothing here takes memory for an empty row."""

    places: Tile
    """Each entry's row times `length`, plus its column. They are in order."""
    values: Tile
    length: int

    @classmethod
    def of(cls, tile: AnyTile, dtype: np.dtype[Any]) -> "_Lines":
        rows, columns, values = _entries(tile)
        places = rows * tile.shape[1] + columns
        order = np.argsort(places, kind="stable")
        return cls(places[order], values[order].astype(dtype, copy=False), tile.shape[1])

    def extents(self, lines: Tile) -> tuple[Tile, Tile]:
        """Where each of these lines starts, and how many entries it has."""
        count = int(lines.max()) + 1
        if count <= len(lines):
            edges = self.places.searchsorted(np.arange(count + 1) * self.length)
            return edges[lines], np.diff(edges)[lines]
        starts = self.places.searchsorted(lines * self.length)
        return starts, self.places.searchsorted((lines + 1) * self.length) - starts


def add_masked_sparse_product(
    total: Total | None, tiles: list[AnyTile], dtype: np.dtype[Any]
) -> Total:
    """Of (mask, left, right): `total + left @ right`, where the mask is not zero."""
    mask, left, right = tiles
    if dtype.kind in "iu":
        total = total or ExactSum(dtype)
        total.add_terms(lambda *terms: _product_at(mask, *terms), [left, right], left.shape[1])
        return total
    product = _product_at(mask, left, right, dtype)
    return product if total is None else sparse_sum(total, product)


def _product_at(mask: AnyTile, left: AnyTile, right: AnyTile, dtype: np.dtype[Any]) -> AnyTile:
    counts = [t.nnz if is_sparse(t) else np.count_nonzero(t) for t in (mask, left, right)]
    if not all(counts):
        nowhere = np.empty(0, np.int32)
        return from_entries(np.empty(0, dtype), nowhere, nowhere, mask.shape)
    require_bytes(ENTRY_BYTES * int(sum(counts)))
    *indices, _ = _entries(mask)
    sides = _Lines.of(left, dtype), _Lines.of(right.T, dtype)
    extents = [side.extents(lines) for side, lines in zip(sides, indices, strict=True)]
    is_row_shorter, sums = extents[0][1] <= extents[1][1], np.zeros(len(indices[0]), dtype)
    for short, is_shorter in enumerate((is_row_shorter, ~is_row_shorter)):
        (starts, lengths), long_lines = extents[short], indices[1 - short]
        at = np.flatnonzero(is_shorter & (lengths > 0))
        # Look-ups in the same line then follow each other, and find it in the cache.
        at = at[np.argsort(long_lines[at], kind="stable")]
        chunks = np.cumsum(lengths[at]) // CHUNK_LOOKUPS
        for first, stop in pairwise([0, *np.flatnonzero(np.diff(chunks)) + 1, len(at)]):
            part = at[first:stop]
            lines = starts[part], lengths[part], long_lines[part]
            sums[part] = _dot_products(sides[short], sides[1 - short], *lines)
    found = np.flatnonzero(sums)
    return from_entries(sums[found], indices[0][found], indices[1][found], mask.shape)


def _dot_products(short: _Lines, long: _Lines, starts: Tile, lengths: Tile, lines: Tile) -> Tile:
    """Of each stretch of `short` with a line of `long`. Terms are added along the inner axis."""
    owners = np.repeat(np.arange(len(starts)), lengths)
    ours = np.arange(len(owners)) + (starts - (np.cumsum(lengths) - lengths))[owners]
    sums = np.zeros(len(starts), short.values.dtype)
    if not len(starts):
        return sums
    shifts = (lines - short.places[starts] // short.length) * long.length
    wanted = short.places[ours] + shifts[owners]
    low, high = long.places.searchsorted(np.array([lines[0], lines[-1] + 1]) * long.length)
    near = long.places[low:high]
    theirs = near.searchsorted(wanted)
    met = np.flatnonzero(near.take(theirs, mode="clip") == wanted)
    np.add.at(sums, owners[met], short.values[ours[met]] * long.values[low + theirs[met]])
    return sums


def _entries(tile: AnyTile) -> tuple[Tile, Tile, Tile]:
    """The rows, columns and values of all that is not zero."""
    if not is_sparse(tile):
        rows, columns = np.nonzero(tile)
        return rows, columns, tile[rows, columns]
    tile = tile.tocoo()
    kept = slice(None) if tile.data.all() else tile.data != 0
    return tile.row[kept].astype(np.int64), tile.col[kept].astype(np.int64), tile.data[kept]
