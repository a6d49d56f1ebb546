"""Finds the value at a rank of a sort without sorting: by counting its digits, highest first."""

from typing import Any

import numpy as np

from cumulon.tiles.blocks import block_regions, block_shape
from cumulon.tiles.grid import Tile
from cumulon.tiles.sparse import AnyTile, is_sparse


def to_ordered_bits(values: Tile) -> Tile:
    """Unsigned integers in the order of the values. NaN is last, and the two zeros are one."""
    size = values.dtype.itemsize
    sign = np.array(1 << 8 * size - 1, f"u{size}")
    if values.dtype.kind != "f":
        shifted: Tile = values.view(sign.dtype) ^ sign * (values.dtype.kind == "i")
        return shifted
    signed = (values + 0).view(f"i{size}")
    bits: Tile = (signed >> 8 * size - 1).view(sign.dtype)
    bits |= sign
    bits ^= signed.view(sign.dtype)
    if (is_nan := np.isnan(values)).any():
        bits[is_nan] = np.iinfo(sign.dtype).max
    return bits


def from_ordered_bits(bits: Tile, dtype: np.dtype[Any]) -> Tile:
    sign = np.array(1 << 8 * dtype.itemsize - 1, f"u{dtype.itemsize}")
    bits = bits.astype(sign.dtype)
    if dtype.kind == "f":
        return np.where(bits >= sign, bits ^ sign, ~bits).view(dtype)
    values: Tile = (bits ^ sign * (dtype.kind == "i")).view(dtype)
    return values


def count_digits(counts: Tile, tile: AnyTile, prefixes: Tile | None, shift: int) -> None:
    """Add to `counts`, by prefix, digit and column. The digit lies `shift` bits from the right,
    and counts where the bits above it are one of its column's `prefixes`."""
    if is_sparse(tile):
        entries, columns = tile.tocoo(), np.arange(tile.shape[1])
        zeros = tile.shape[0] - np.bincount(entries.col, minlength=len(columns))
        _count(counts, entries.data[None], entries.col, prefixes, shift)
        _count(counts, np.zeros((1, len(columns)), tile.dtype), columns, prefixes, shift, zeros)
        return
    for rows, across in block_regions(tile.shape, block_shape(tile.shape)):
        _count(counts, tile[rows, across], np.arange(across.start, across.stop), prefixes, shift)


def _count(
    counts: Tile,
    values: Tile,
    columns: Tile,
    prefixes: Tile | None,
    shift: int,
    repeats: Tile | None = None,
) -> None:
    bits, (_, digits, width) = to_ordered_bits(values) >> shift, counts.shape
    above = None if prefixes is None else bits >> digits.bit_length() - 1
    for number, table in enumerate(counts):
        chosen, across = bits, np.arange(len(columns))
        if prefixes is not None:
            at = np.flatnonzero(above == prefixes[number, columns].astype(bits.dtype))
            down, across = np.divmod(at, max(len(columns), 1))
            chosen = bits[down, across]
        places = (chosen.astype(np.intp) & digits - 1) * width + columns[across]
        np.add.at(table.ravel(), places.ravel(), 1 if repeats is None else repeats[across])


def next_digits(counts: Tile, prefixes: Tile, ranks: Tile) -> tuple[Tile, Tile]:
    """The prefixes with one more digit, and the ranks among the values that have those.
    `counts` is by line, prefix and digit, and the others are by line and prefix."""
    is_before = counts.cumsum(axis=2) <= ranks[..., None]
    digits, passed = is_before.sum(axis=2), (counts * is_before).sum(axis=2)
    return prefixes * counts.shape[2] + digits.astype(np.uint64), ranks - passed.astype(np.uint64)
