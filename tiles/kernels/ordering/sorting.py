"""Sorts lines as NumPy's stable sort does: NaN last, and equal values by their positions."""

from typing import Any

import numpy as np

from cumulon.tiles.cores import spans
from cumulon.tiles.grid import Tile

EXCHANGED_ELEMENTS = 2**15
"""So many of each band, and their temporaries, stay in the cache."""


def as_keys(values: Tile, descending: bool) -> Tile:
    """What sorts in ascending order, with NaN still last. It is its own inverse."""
    if not descending:
        return values
    keys: Tile = -values if values.dtype.kind == "f" else ~values
    return keys


def pair_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """One that holds those values and any position exactly."""
    return dtype if dtype.kind in "iu" and dtype.itemsize == 8 else np.dtype(float)


def as_pairs(values: Tile, positions: Tile) -> Tile:
    """Each value, followed by its position."""
    pairs = np.empty((len(values), 2 * values.shape[1]), pair_dtype(values.dtype))
    pairs[:, ::2], pairs[:, 1::2] = values, positions
    return pairs


def from_pairs(pairs: Tile) -> tuple[Tile, Tile]:
    return pairs[:, ::2], pairs[:, 1::2].astype(np.int64)


def sorted_with_positions(keys: Tile, positions: Tile | None, has_runs: bool) -> tuple[Tile, Tile]:
    """Positions count from 0 unless they are given. NumPy's stable sort merges sorted runs quickly.
    On anything else, the other is faster."""
    keys, positions = in_order(keys.argsort(kind="stable" if has_runs else None), keys, positions)
    before, after = keys[:, :-1], keys[:, 1:]
    differs = (before != after) & (before == before)
    if differs.all():
        return keys, positions
    ties = positions.copy()
    ties[:, 1:] += differs.cumsum(axis=1) << 32
    return in_order(ties.argsort(kind="stable" if has_runs else None), keys, positions)


def compare_exchange(upper: Tile, lower: Tile, descending: bool) -> None:
    """Swaps the elements of `lower` with those of `upper` that they should come before. Both have
    rows, then a value and perhaps its position, then columns. `lower` may have fewer rows."""
    bits = np.dtype(f"u{upper.itemsize}")
    for rows in spans(len(lower), max(EXCHANGED_ELEMENTS // upper[0].size, 1)):
        above, below = upper[rows], lower[rows]
        first, second = as_keys(above[:, 0], descending), as_keys(below[:, 0], descending)
        swaps = (second < first) | (first != first)
        if upper.shape[1] > 1:
            is_tied = (first == second) | ((first != first) & (second != second))
            np.less(below[:, 1], above[:, 1], out=swaps, where=is_tied)
        for part in range(upper.shape[1]):
            # Unlike `where`, this has no branch to mispredict.
            one, other = above[:, part].view(bits), below[:, part].view(bits)
            differences = (one ^ other) * swaps
            one ^= differences
            other ^= differences


def in_order(order: Tile, keys: Tile, positions: Tile | None) -> tuple[Tile, Tile]:
    """Faster than `take_along_axis`."""
    places = order + keys.shape[1] * np.arange(len(keys))[:, None]
    return keys.take(places), order if positions is None else positions.take(places)
