"""Lowers distances along the edges of a frontier, with work that follows its size.

Tiles never change, and a copy of all distances would cost more than a small frontier does. So the
distances are a dense *settled* tile and a sparse one of *recent* changes, which are settled only
once there are enough to pay for the copy.
"""

import numpy as np

from cumulon.tiles.blocks import true_places
from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.graphs.semirings import (
    Semiring,
    SparseTotal,
    join_product,
    ranges,
    row_extents,
)
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, empty_tile, is_sparse, sorted_entries

COPIES_AN_ENTRY = 8
"""Carrying a recent change through an iteration costs about as much as copying so many numbers."""
MIN_COUNTED_FRONTIER = 16
LISTED_SHARE, MIN_LISTED_EDGES = 1 / 32, 2**12
"""Up to so many edges for each distance of a tile are listed and sorted. More are joined in a copy
of the whole tile."""


class Entries:
    """Those of a tile of a sparse matrix, stored zeros among them."""

    def __init__(self, tile: AnyTile) -> None:
        self.shape: Shape = tile.shape
        if is_sparse(tile):
            found = tile.tocoo()
            self.rows, self.columns, self.values = found.row, found.col, found.data
        else:
            self.rows, self.columns = true_places(tile != 0)
            self.values = tile[self.rows, self.columns]

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def among_infinities(self) -> Tile:
        dense: Tile = hold(np.full(self.shape, np.inf))
        dense[self.rows, self.columns] = self.values
        return dense

    def at(self, rows: Tile, columns: Tile) -> Tile:
        """Infinity where there is no entry."""
        own = np.ravel_multi_index((self.rows, self.columns), self.shape)
        wanted, order = (
            np.ravel_multi_index((rows, columns), self.shape),
            own.argsort(kind="stable"),
        )
        nearest = order[np.minimum(own[order].searchsorted(wanted), len(own) - 1)]
        return np.where(own[nearest] == wanted, self.values[nearest], np.inf)


def is_time_to_settle(recent: AnyTile, frontier: AnyTile) -> bool:
    """Evens out the cost of the copies and that of carrying the changes in between."""
    old, new = (t.nnz if is_sparse(t) else np.count_nonzero(t) for t in (recent, frontier))
    size = recent.shape[0] * recent.shape[1]
    return bool(COPIES_AN_ENTRY * (old + new) ** 2 > size * max(new, MIN_COUNTED_FRONTIER))


def with_changes(settled: Tile, *changes: AnyTile) -> Tile:
    """A new tile. Later changes are the lower ones."""
    copy: Tile = settled.copy()
    for found in map(Entries, changes):
        copy[found.rows, found.columns] = found.values
    return copy


def still_recent(recent: AnyTile, frontier: AnyTile) -> AnyTile:
    if is_time_to_settle(recent, frontier):
        return empty_tile(recent.shape, recent.dtype)
    if is_sparse(frontier) and not frontier.nnz:
        return recent
    total = SparseTotal("minimum", recent.shape, recent.dtype)
    for found in map(Entries, (recent, frontier)):
        total.join(found.rows, found.columns, found.values)
    return total.finished()


def least_distances(frontier: AnyTile, sources: AnyTile) -> Tile:
    least, found = np.full(frontier.shape[0], np.inf), Entries(frontier)
    if len(least) == 1:
        least[0] = found.values.min(initial=np.inf)
    else:
        np.minimum.at(least, found.rows, found.values)
    if (least < 0).any():
        own = Entries(sources)
        least[own.rows[found.at(own.rows, own.columns) < 0]] = -np.inf
    return least[:, None]


class Offers:
    """The lengths of paths into one tile's nodes that are shorter than their distances."""

    def __init__(self, settled: Tile, recent: AnyTile, counts_edges: bool) -> None:
        self._settled, self._recent, self._counts_edges = settled, recent, counts_edges
        self._listed = SparseTotal("minimum", settled.shape, settled.dtype)
        self._max_listed = max(LISTED_SHARE * settled.size, MIN_LISTED_EDGES)
        self._whole: Tile | None = None

    def extend(self, frontier: Entries, edges: AnyTile) -> None:
        """Add the paths that go on from the frontier by one of the edges."""
        if not len(frontier) or (is_sparse(edges) and not edges.nnz):
            return
        is_few = is_sparse(edges) and len(frontier) * edges.nnz <= self._max_listed * edges.shape[0]
        extents = row_extents(edges, frontier.columns) if is_few else None
        if extents is None or extents.counts.sum() > self._max_listed:
            self._extend_whole(frontier.among_infinities, edges)
            return
        used, counts = ranges(extents.starts, extents.counts), extents.counts
        lengths = frontier.values.repeat(counts) + (1 if self._counts_edges else edges.data[used])
        rows, columns = frontier.rows.repeat(counts), extents.columns[used]
        is_shorter = lengths < self._settled[rows, columns]
        self._listed.join(rows[is_shorter], columns[is_shorter], lengths[is_shorter])

    def _extend_whole(self, distances: Tile, edges: AnyTile) -> None:
        if self._whole is None:
            self._whole = hold(self._settled.copy())
        ring = Semiring("minimum", "first" if self._counts_edges else "add")
        join_product(
            ring, self._whole, distances + 1 if self._counts_edges else distances, edges, True
        )

    def finished(self) -> AnyTile:
        rows, columns, lengths = self._listed.entries()
        if (whole := self._whole) is not None:
            whole[rows, columns] = np.minimum(whole[rows, columns], lengths)
            rows, columns = true_places(whole < self._settled)
            lengths = whole[rows, columns]
        if len(lengths) and len(recent := Entries(self._recent)):
            is_shorter = lengths < recent.at(rows, columns)
            rows, columns, lengths = rows[is_shorter], columns[is_shorter], lengths[is_shorter]
        return sorted_entries(lengths, rows, columns, self._settled.shape)
