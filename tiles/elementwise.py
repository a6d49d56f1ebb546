"""Element-wise kernels whose result is sparse: they work at the entries that can be non-zero."""

from collections.abc import Callable, Sequence

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import AnyTile, as_csr, as_dense, entry_rows, is_sparse, with_values

STRIP_ELEMENTS = 2**24
"""The most that is made dense at once: a sparse tile may be far larger than a dense one."""

Function = Callable[[list[Tile]], Tile]


def apply_sparse(
    function: Function, tiles: Sequence[AnyTile], zero_sets: Sequence[tuple[int, ...]]
) -> AnyTile:
    """Apply a function that is zero wherever all operands of one of `zero_sets` are."""
    usable = [group for group in zero_sets if all(is_sparse(tiles[at]) for at in group)]
    if not usable:
        return _in_strips(function, tiles)
    first, *others = min(usable, key=lambda group: sum(tiles[at].nnz for at in group))
    pattern = tiles[first].tocsr()
    for other in others:
        if not _same_entries(pattern, tiles[other]):
            pattern = pattern.astype(bool) + tiles[other].astype(bool)
    return with_values(pattern, function([_values_at(pattern, tile) for tile in tiles]))


def _same_entries(pattern: AnyTile, tile: AnyTile) -> bool:
    return (
        tile.format == "csr"
        and np.array_equal(pattern.indptr, tile.indptr)
        and np.array_equal(pattern.indices, tile.indices)
    )


def _values_at(pattern: AnyTile, tile: AnyTile) -> Tile:
    if not pattern.nnz:
        return np.empty(0, tile.dtype)
    if is_sparse(tile) and _same_entries(pattern, tile):
        values: Tile = tile.data
    else:
        whole = tile.tocsr() if is_sparse(tile) else np.broadcast_to(tile, pattern.shape)
        values = whole[entry_rows(pattern), pattern.indices]
    return values


def _in_strips(function: Function, tiles: Sequence[AnyTile]) -> AnyTile:
    rows, columns = np.broadcast_shapes(*(tile.shape for tile in tiles))
    if rows * columns <= STRIP_ELEMENTS:
        return function([as_dense(tile) for tile in tiles])
    from scipy.sparse import vstack

    step = max(1, STRIP_ELEMENTS // columns)
    strips = (
        [as_dense(tile[start : start + step] if tile.shape[0] == rows else tile) for tile in tiles]
        for start in range(0, rows, step)
    )
    return vstack([as_csr(function(strip)) for strip in strips], "csr")
