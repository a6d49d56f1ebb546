"""Sorts lines as NumPy's stable sort does: NaN last, and equal values by their positions."""

from typing import Any

import numpy as np

from cumulon.tiles.grid import Tile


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


def sorted_with_positions(keys: Tile, positions: Tile, has_runs: bool) -> tuple[Tile, Tile]:
    """NumPy's stable sort merges sorted runs quickly. On anything else, the other is faster."""
    keys, positions = in_order(keys.argsort(kind="stable" if has_runs else None), keys, positions)
    before, after = keys[:, :-1], keys[:, 1:]
    differs = (before != after) & (before == before)
    if differs.all():
        return keys, positions
    ties = positions.copy()
    ties[:, 1:] += differs.cumsum(axis=1) << 32
    return in_order(ties.argsort(kind="stable" if has_runs else None), keys, positions)


def in_order(order: Tile, keys: Tile, positions: Tile) -> tuple[Tile, Tile]:
    """Faster than `take_along_axis`."""
    places = order + keys.shape[1] * np.arange(len(keys))[:, None]
    return keys.take(places), positions.take(places)
