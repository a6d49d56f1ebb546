"""Products of a sparse tile and a dense one.

They call the loops behind SciPy's `@`, which are private but can add into a total in place.
Each element's terms are added in the order of the tile's entries.
"""

import math
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from cumulon.tiles.blocks import in_row_order
from cumulon.tiles.grid import Tile
from cumulon.tiles.memory_limit import spare_bytes
from cumulon.tiles.sparse import AnyTile, is_sparse, tile_bytes

STRIP_BYTES = 2**20
"""Of the dense rows among which a strip's entries pick, so that they stay in a core's cache."""
MIN_STRIPS = 3
MIN_STRIP_ROW_BYTES = 256
"""With shorter dense rows, sorting the entries into strips costs more than it saves."""
MIN_ENTRIES_IN_STRIP_LINE = 2
"""Every strip makes a pass over the other dense side."""


def can_add_into(total: Tile, left: AnyTile) -> bool:
    """Whether `mixed_product` can take that total."""
    return bool((total if is_sparse(left) else total.T).flags.c_contiguous)


def mixed_product(left: AnyTile, right: AnyTile, total: Tile | None = None) -> Tile:
    """`left @ right`, added to `total` in place if there is one. All have one dtype."""
    if is_sparse(left):
        return _sparse_times_dense(left, False, right, total)
    return _sparse_times_dense(right, True, left.T, None if total is None else total.T).T


def _sparse_times_dense(tile: AnyTile, flipped: bool, dense: Tile, total: Tile | None) -> Tile:
    """With `flipped`, by the tile's transpose, which SciPy would be slow to make."""
    loops, width, step = _loops(), dense.shape[1], -1 if flipped else 1
    rows, inner = tile.shape[::step]
    if total is None:
        total = np.zeros((rows, width), dense.dtype)
    # The loops check no bounds, and would write into a copy of a total in another order.
    if (len(dense), total.shape) != (inner, (rows, width)) or not total.flags.c_contiguous:
        raise ValueError(f"cannot add the product of {(rows, inner)} by {dense.shape} to its total")
    vectors = in_row_order(dense).reshape(-1), total.reshape(-1)
    if tile.format == "coo":
        entries = *tile.coords[::step], tile.data
        if width == 1:
            loops.coo_matvec(len(tile.data), *entries, *vectors)
        else:
            loops.coo_matmat_dense(len(tile.data), width, *entries, *vectors)
        return total
    is_by_rows = (tile.format == "csr") != flipped
    if width == 1:
        loop = loops.csr_matvec if is_by_rows else loops.csc_matvec
        loop(rows, inner, tile.indptr, tile.indices, tile.data, *vectors)
    else:
        loop = loops.csr_matvecs if is_by_rows else loops.csc_matvecs
        for strip in _strips(tile, width * dense.itemsize):
            loop(rows, inner, width, *strip, *vectors)
    return total


def pays_to_cut(lines: int, length: int, entries: float, dense_row_bytes: int) -> bool:
    """Into strips: a tile of so many lines of that length."""
    count = math.ceil(length * dense_row_bytes / STRIP_BYTES)
    has_full_lines = entries >= MIN_ENTRIES_IN_STRIP_LINE * count * lines
    return dense_row_bytes >= MIN_STRIP_ROW_BYTES and count >= MIN_STRIPS and has_full_lines


def _strips(tile: AnyTile, dense_row_bytes: int) -> list[tuple[Tile, Tile, Tile]]:
    """The pointers, indices and values of CSR or CSC tiles that add up to this one, each with a
    range of its indices. The indices are sorted, so that changes the order of no sum."""
    lines, length = tile.shape if tile.format == "csr" else tile.shape[::-1]
    if (
        not pays_to_cut(lines, length, tile.nnz, dense_row_bytes)
        or 2 * tile_bytes(tile) > spare_bytes()
        or not tile.has_sorted_indices
    ):
        return [(tile.indptr, tile.indices, tile.data)]
    count, index = math.ceil(length * dense_row_bytes / STRIP_BYTES), tile.indices.dtype
    places = tile.indices // math.ceil(length / count)
    places *= lines
    places += np.arange(lines, dtype=index).repeat(np.diff(tile.indptr))
    starts = np.empty(count * lines + 1, index)
    entries = np.empty_like(tile.indices), np.empty_like(tile.data)
    _loops().coo_tocsr(
        count * lines, length, tile.nnz, places, tile.indices, tile.data, starts, *entries
    )
    return [(starts[at * lines : (at + 1) * lines + 1], *entries) for at in range(count)]


@cache
def _loops() -> Any:
    return import_module("scipy.sparse._sparsetools")
