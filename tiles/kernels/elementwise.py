"""Element-wise kernels whose result is sparse: they work at the entries that can be non-zero."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np

from cumulon.tiles.grid import Tile
from cumulon.tiles.memory_limit import hold, require_bytes
from cumulon.tiles.sparse import (
    AnyTile,
    as_csr,
    as_dense,
    entry_rows,
    from_entries,
    is_hypersparse,
    is_sparse,
    tile_bytes,
    with_values,
)

STRIP_ELEMENTS = 2**20
"""The most that is made dense at once: a sparse tile may be far larger than a dense one."""

Function = Callable[[list[Tile]], Tile]


class OnInfinity(Enum):
    """What a step does with an infinity that may stand for NaN."""

    NAN = auto()
    FAIL = auto()


def without_infinity(tile: AnyTile, policy: OnInfinity) -> AnyTile:
    """Changes the tile, which must be a new one."""
    values = tile.data if is_sparse(tile) else tile
    if (is_infinite := np.isinf(values)).any():
        if policy is OnInfinity.FAIL:
            raise ValueError(
                "a product that the compiler has regrouped is infinite, where it may be NaN as "
                "written, and a later step tells the two apart. Replace infinities and zero "
                "divisors with cm.where first, or make the Program with rewrite=False"
            )
        values[is_infinite] = np.nan
    return tile


def apply_sparse(
    function: Function, tiles: Sequence[AnyTile], zero_sets: Sequence[tuple[int, ...]]
) -> AnyTile:
    """Apply a function that is zero wherever all operands of one of `zero_sets` are."""
    shape = np.broadcast_shapes(*(tile.shape for tile in tiles))
    tiles = [tile if tile.shape == shape else as_dense(tile) for tile in tiles]
    usable = [group for group in zero_sets if all(is_sparse(tiles[at]) for at in group)]
    if not usable:
        return _in_strips(function, tiles)
    first, *others = min(usable, key=lambda group: sum(tiles[at].nnz for at in group))
    require_bytes(2 * sum(tile_bytes(tiles[at]) for at in (first, *others)))
    patterns = [tiles[at] for at in (first, *others)]
    if tiles[first].format == "coo" and _share_coordinates(tiles[first], tiles):
        return _at_shared_coordinates(function, tiles, tiles[first])
    if all(each.format == "coo" and is_hypersparse(shape, each.nnz) for each in patterns):
        return _at_coordinates(function, tiles, patterns)
    # CSR can look entries up.
    tiles = [tile.tocsr() if is_sparse(tile) else tile for tile in tiles]
    pattern = tiles[first]
    for other in others:
        if not _same_entries(pattern, tiles[other]):
            pattern = pattern.astype(bool) + tiles[other].astype(bool)
    return with_values(pattern, function([_values_at(pattern, tile) for tile in tiles]))


def _share_coordinates(pattern: AnyTile, tiles: Sequence[AnyTile]) -> bool:
    return all(
        tile.format == "coo" and all(map(np.array_equal, tile.coords, pattern.coords))
        for tile in tiles
        if is_sparse(tile) and tile is not pattern
    )


def _at_shared_coordinates(function: Function, tiles: Sequence[AnyTile], first: AnyTile) -> AnyTile:
    arrays = [
        tile.data if is_sparse(tile) else np.broadcast_to(tile, first.shape)[first.coords]
        for tile in tiles
    ]
    result = from_entries(function(arrays), first.row, first.col, first.shape)
    result.has_canonical_format = first.has_canonical_format
    return result


def _at_coordinates(
    function: Function, tiles: Sequence[AnyTile], patterns: Sequence[AnyTile]
) -> AnyTile:
    """At the entries of some COO tiles, in a time that does not grow with their rows."""
    shape = patterns[0].shape
    places = np.unique(np.concat([_flat_places(pattern) for pattern in patterns]))
    rows, columns = np.divmod(places, shape[1])

    def values_of(tile: AnyTile) -> Tile:
        if not is_sparse(tile):
            return np.broadcast_to(tile, shape)[rows, columns]
        tile, values = tile.tocoo(), np.zeros(len(places), tile.dtype)
        _, ours, theirs = np.intersect1d(places, _flat_places(tile), True, True)
        values[ours] = tile.data[theirs]
        return values

    return from_entries(function(list(map(values_of, tiles))), rows, columns, shape)


def _flat_places(tile: AnyTile) -> Tile:
    places: Tile = tile.row.astype(np.int64) * tile.shape[1] + tile.col
    return places


def _same_entries(pattern: AnyTile, tile: AnyTile) -> bool:
    has_same_rows = np.array_equal(pattern.indptr, tile.indptr)
    return has_same_rows and np.array_equal(pattern.indices, tile.indices)


def _values_at(pattern: AnyTile, tile: AnyTile) -> Tile:
    if not pattern.nnz:
        return np.empty(0, tile.dtype)
    if is_sparse(tile) and _same_entries(pattern, tile):
        values: Tile = tile.data
    else:
        whole = tile if is_sparse(tile) else np.broadcast_to(tile, pattern.shape)
        values = whole[entry_rows(pattern), pattern.indices]
    return values


def _in_strips(function: Function, tiles: Sequence[AnyTile]) -> AnyTile:
    rows, columns = np.broadcast_shapes(*(tile.shape for tile in tiles))
    elements = int(rows) * int(columns)
    has_dense_operand = any(not is_sparse(tile) and tile.size == elements for tile in tiles)
    if elements <= STRIP_ELEMENTS or has_dense_operand:
        require_bytes(elements * sum(tile.dtype.itemsize for tile in tiles if is_sparse(tile)))
        return function([as_dense(tile) for tile in tiles])
    from scipy.sparse import vstack

    step, strips = max(1, STRIP_ELEMENTS // columns), []
    tiles = [tile.tocsr() if is_sparse(tile) else tile for tile in tiles]
    for start in range(0, rows, step):
        cut = (tile[start : start + step] if tile.shape[0] == rows else tile for tile in tiles)
        strips.append(hold(as_csr(function([as_dense(tile) for tile in cut]))))
    require_bytes(sum(map(tile_bytes, strips)))
    return vstack(strips, "csr")
