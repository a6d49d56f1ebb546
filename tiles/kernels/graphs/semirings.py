"""Products of tiles in which a minimum or a maximum takes the place of the sum.

An absent entry gives no term. Nor does a dense operand's element that equals the reduction's
identity, such as infinity for a minimum. So a product visits only the edges of a frontier.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.graphs.edge_loops import edge_loop
from cumulon.tiles.kernels.integers import require_true_result
from cumulon.tiles.kernels.reductions import identity_of
from cumulon.tiles.memory_limit import hold, require_bytes
from cumulon.tiles.sparse import AnyTile, arrays_of, as_csr, is_sparse, sorted_entries

REDUCERS = "minimum", "maximum"
COMBINERS = "add", "multiply", "logical_and", "first", "second"
CHUNK_TERMS = 2**16
"""So many terms of dense tiles are made and reduced at a time, in the cache."""
SORTED_TERMS = 2**20
"""So many terms of two sparse tiles are sorted at a time."""
MAX_SEARCHED_SHARE = 1 / 128
"""Of a COO tile's entries: the most rows that are looked up by bisection."""


class Semiring(NamedTuple):
    reduce: str
    """One of `REDUCERS`."""
    combine: str
    """One of `COMBINERS`. "first" and "second" give the left or the right element."""
    skips_identity: bool = True
    """Otherwise every element of a dense operand gives terms, as in NumPy."""

    @property
    def ufunc(self) -> np.ufunc:
        return np.minimum if self.reduce == "minimum" else np.maximum

    @property
    def ignores_left(self) -> bool:
        return self.combine == "second"

    @property
    def ignores_right(self) -> bool:
        return self.combine == "first"

    @property
    def is_arithmetic(self) -> bool:
        return self.combine in ("add", "multiply")

    def swapped(self) -> "Semiring":
        """For the transposed product."""
        other = {"first": "second", "second": "first"}.get(self.combine, self.combine)
        return self._replace(combine=other)

    def identity(self, dtype: np.dtype[Any]) -> Any:
        return dtype.type(identity_of(self.reduce, dtype))

    def terms(self, left: Any, right: Any, dtype: np.dtype[Any]) -> Tile:
        """The result may be one of the two, and is not broadcast against one that is ignored."""
        if self.ignores_left or self.ignores_right:
            return np.asarray(right if self.ignores_left else left, dtype)
        left, right = np.asarray(left, dtype), np.asarray(right, dtype)
        if dtype.kind in "iu":
            require_true_result(self.combine, [left, right], dtype)
        terms: Tile = getattr(np, self.combine)(left, right)
        return terms

    def present(self, tile: Tile, is_of_sparse: bool, is_ignored: bool) -> Tile:
        """The elements of a NumPy tile that give terms."""
        if is_of_sparse or self.combine == "logical_and":
            return tile.astype(bool, copy=False)
        if not self.skips_identity or (is_ignored and tile.dtype.kind != "f"):
            return np.ones(tile.shape, bool)
        # An integer is no infinity, unless it is passed on as it is.
        none = identity_of(self.reduce, np.dtype(float) if self.is_arithmetic else tile.dtype)
        is_present: Tile = tile != none
        return is_present


def join_product(
    ring: Semiring, total: Tile, left: Tile, right: AnyTile, right_is_sparse: bool
) -> None:
    """Join the product of a tile of a dense matrix and any tile into `total`."""
    is_active = ring.present(left, False, ring.ignores_left)
    if not is_sparse(right):
        is_edge = ring.present(right, right_is_sparse, ring.ignores_right)
        _join_dense(ring, total, (left, is_active), (right, is_edge))
    elif right.nnz:
        _join_sparse(ring, total, left, is_active, right)


def _join_dense(
    ring: Semiring, total: Tile, left: tuple[Tile, Tile], right: tuple[Tile, Tile]
) -> None:
    """Each side is its values, and which of them are present."""
    identity, width = ring.identity(total.dtype), total.shape[1]
    may_overflow = ring.is_arithmetic and total.dtype.kind in "iu"
    used = np.flatnonzero(left[1].any(axis=0) & right[1].any(axis=1))
    depth = max(CHUNK_TERMS // width // min(len(total), 4), 1)
    height = max(CHUNK_TERMS // width // depth, 1)
    for inner in np.split(used, range(depth, len(used), depth)) if len(used) else ():
        (a, has_a), (b, has_b) = (x[:, inner, None] for x in left), (x[inner] for x in right)
        are_all_present = has_a.all() and has_b.all()
        for start in range(0, len(total), height):
            rows = slice(start, start + height)
            if are_all_present:
                terms = ring.terms(a[rows], b, total.dtype)
            else:
                is_term = has_a[rows] & has_b
                # What gives no term must not overflow.
                firsts = np.where(is_term, a[rows], 0) if may_overflow else a[rows]
                terms = np.where(is_term, ring.terms(firsts, b, total.dtype), identity)
            ring.ufunc(total[rows], ring.ufunc.reduce(terms, axis=-2), out=total[rows])


def _join_sparse(ring: Semiring, total: Tile, left: Tile, is_active: Tile, tile: AnyTile) -> None:
    if ring.is_arithmetic and total.dtype.kind in "iu":
        # The loops do not check for overflow.
        found = tile.tocoo()
        for vector in left:
            ring.terms(vector[found.row], found.data, total.dtype)
    # Numba has no half precision. Rounding twice changes no sum or product of two such numbers.
    wide = total.astype(np.float32) if total.dtype == np.float16 else total
    loop = edge_loop(ring.reduce, ring.combine, wide.dtype, tile.format)
    for row in np.flatnonzero(is_active.any(axis=1)):
        vector = is_active[row] if ring.ignores_left else left[row].astype(wide.dtype, copy=False)
        loop(wide[row], vector, is_active[row], *_within_reach(tile, is_active[row]))
    if wide is not total:
        total[:] = wide


class RowExtents(NamedTuple):
    """Where some rows' entries lie in a tile's arrays."""

    starts: Tile
    counts: Tile
    columns: Tile
    """Of all the tile's entries."""


def row_extents(tile: AnyTile, rows: Tile) -> RowExtents | None:
    """None unless the tile is sorted by rows."""
    if tile.format == "csr":
        return RowExtents(starts := tile.indptr[rows], tile.indptr[rows + 1] - starts, tile.indices)
    if tile.format != "coo" or not tile.has_canonical_format:
        return None
    starts = tile.row.searchsorted(rows := rows.astype(tile.row.dtype))
    return RowExtents(starts, tile.row.searchsorted(rows, "right") - starts, tile.col)


def _within_reach(tile: AnyTile, is_active: Tile) -> tuple[Tile, ...]:
    """A tile's arrays. Of a sorted COO tile, only the rows of a small frontier."""
    is_few = tile.format == "coo" and np.count_nonzero(is_active) <= MAX_SEARCHED_SHARE * tile.nnz
    if not (is_few and (extents := row_extents(tile, np.flatnonzero(is_active)))):
        return arrays_of(tile)
    entries = ranges(extents.starts, extents.counts)
    return tuple(array[entries] for array in arrays_of(tile))


def _chunks(ends: Tile, size: int) -> Iterator[slice]:
    """Runs of ranges with about so many places in all, given where each range ends."""
    if len(ends) and ends[-1]:
        cuts = ends.searchsorted(np.arange(size, ends[-1], size, dtype=ends.dtype)) + 1
        yield from (slice(a, b) for a, b in pairwise([0, *cuts.tolist(), len(ends)]) if a < b)


def ranges(starts: Tile, counts: Tile) -> Tile:
    """The ranges from each start, end to end."""
    ends = np.cumsum(counts)
    places: Tile = (starts - (ends - counts)).repeat(counts)
    places += np.arange(len(places))
    return places


class SparseTotal:
    """A sparse tile that terms are joined into."""

    def __init__(self, reduce: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._ufunc: np.ufunc = getattr(np, reduce)
        self._shape, self._dtype = shape, dtype
        self._pieces = [(np.empty(0, np.int64), np.empty(0, dtype))]
        self._unsorted = 0

    def join(self, rows: Tile, columns: Tile, terms: Tile) -> None:
        places = self._places(rows, columns)
        self._pieces.append((hold(places), hold(terms.copy())))
        self._unsorted += len(places)
        if self._unsorted > max(SORTED_TERMS, len(self._pieces[0][0])):
            self._sort()

    def join_product(
        self, ring: Semiring, left: AnyTile, right: AnyTile, mask: AnyTile = None
    ) -> None:
        """Of two tiles of sparse matrices, and if a mask is given only where that is not zero."""
        left, right = (left if is_sparse(left) else as_csr(left)).tocoo(), as_csr(right)
        starts = right.indptr[left.col]
        counts = right.indptr[left.col + 1] - starts
        if mask is not None:
            down, across = mask.nonzero()
            wanted = self._places(down, across)
            counts[~np.isin(left.row, down)] = 0
        for chunk in _chunks(np.cumsum(counts), SORTED_TERMS):
            entries, repeats = ranges(starts[chunk], counts[chunk]), counts[chunk]
            terms = ring.terms(left.data[chunk].repeat(repeats), right.data[entries], self._dtype)
            rows, columns = left.row[chunk].repeat(repeats), right.indices[entries]
            kept = slice(None) if mask is None else np.isin(self._places(rows, columns), wanted)
            self.join(rows[kept], columns[kept], terms[kept])

    def entries(self) -> tuple[Tile, Tile, Tile]:
        """Their rows, columns and values, in order."""
        if self._unsorted:
            self._sort()
        places, values = self._pieces[0]
        return *np.divmod(places, self._shape[1]), values

    def finished(self) -> AnyTile:
        rows, columns, values = self.entries()
        return sorted_entries(values, rows, columns, self._shape)

    def _places(self, rows: Tile, columns: Tile) -> Tile:
        places: Tile = rows.astype(np.int64) * self._shape[1] + columns
        return places

    def _sort(self) -> None:
        require_bytes(3 * sum(array.nbytes for piece in self._pieces for array in piece))
        places, terms = map(np.concat, zip(*self._pieces, strict=True))
        places = places[order := places.argsort(kind="stable")]
        firsts = np.flatnonzero(np.diff(places, prepend=-1))
        self._pieces = [(hold(places[firsts]), hold(self._ufunc.reduceat(terms[order], firsts)))]
        self._unsorted = 0


class JoinedEntries(NamedTuple):
    """Joins sparse partial results. An entry that a part lacks does not count as zero."""

    reduce: str

    def merged(self, parts: list[AnyTile]) -> AnyTile:
        total = SparseTotal(self.reduce, parts[0].shape, parts[0].dtype)
        for part in parts:
            found = (part if is_sparse(part) else as_csr(part)).tocoo()
            total.join(found.row, found.col, found.data)
        return total.finished()


def product_at_entries(
    ring: Semiring, mask: AnyTile, left: Tile, right: Tile, dtype: np.dtype[Any]
) -> tuple[Tile, Tile, Tile]:
    """The rows, columns and values of the product of two dense tiles, at a mask's entries."""
    rows, columns = mask.nonzero()
    values, step = np.empty(len(rows), dtype), max(CHUNK_TERMS // left.shape[1], 1)
    right = np.ascontiguousarray(right.T)
    for start in range(0, len(rows), step):
        a, b = left[rows[start : start + step]], right[columns[start : start + step]]
        is_term = ring.present(a, False, ring.ignores_left)
        is_term = is_term & ring.present(b, False, ring.ignores_right)
        values[start : start + step] = ring.ufunc.reduce(
            ring.terms(a, b, dtype), axis=1, where=is_term, initial=ring.identity(dtype)
        )
    return rows, columns, values
