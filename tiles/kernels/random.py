"""Random matrices whose every element depends only on seed, shape and position."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from cumulon.tiles.grid import Region, Shape, Tile, region_shape

STREAMS = {"uniform": 0, "normal": 1, "integers": 2, "permutation": 3}
MAX_SORTED_LENGTH = 4096
"""A shorter permutation comes from sorting, since a cipher on so few values is not uniform."""
FEISTEL_ROUNDS = 6


def random_tile(distribution: str, seed: int, shape: Shape, region: Region) -> Tile:
    """A region of a standard "uniform" or "normal" matrix."""
    bits, tile = _stream(seed, distribution, *shape), np.empty(region_shape(region))
    generator = np.random.Generator(bits)
    for run in _runs(bits, tile, shape, region):
        generator.random(out=run)
    if distribution == "normal":
        from scipy.special import ndtri

        # The quantile of 0 is infinite.
        ndtri(np.maximum(tile, 2.0**-54, out=tile), out=tile)
    return tile


def can_draw(low: int, values: int, dtype: np.dtype[Any]) -> bool:
    """Whether the dtype holds so many integers from `low` on."""
    if dtype.kind not in "biu":
        return False
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values > 0 and least <= low and low + values - 1 <= most


def integer_tile(seed: int, values: int, shape: Shape, region: Region) -> Tile:
    """A region of a uint64 matrix in which each number below `values` is equally likely."""

    def draws(attempt: int) -> Tile:
        bits = _stream(seed, "integers", *shape, attempt)
        tile = np.empty(region_shape(region), np.uint64)
        for run in _runs(bits, tile, shape, region):
            run[...] = bits.random_raw(run.shape)
        return tile

    # Higher draws would favour the low numbers, so another stream's replace them.
    highest, tile, attempts = 2**64 - 1 - 2**64 % values, draws(0), count(1)
    while (is_rejected := tile > highest).any():
        np.copyto(tile, draws(next(attempts)), where=is_rejected)
    return tile % np.uint64(values) if values < 2**64 else tile


def permutation_part(seed: int, length: int, part: slice) -> Tile:
    """Some of a permutation of `range(length)`, without the rest.

    A Feistel network permutes the cells of a square that holds all the positions. It is applied
    again to one that lands beyond them, which Black and Rogaway call cycle walking.
    """
    if length <= MAX_SORTED_LENGTH:
        return _stream(seed, "permutation", length).random_raw(length).argsort(kind="stable")[part]
    tables = _round_tables(seed, length)
    result = _enciphered(np.arange(part.start, part.stop), tables)
    outside = np.flatnonzero(result >= length)
    while len(outside):
        result[outside] = _enciphered(result[outside], tables)
        outside = outside[result[outside] >= length]
    return result


def _stream(seed: int, distribution: str, *key: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(STREAMS[distribution], *key)))


def _runs(bits: np.random.PCG64, tile: Tile, shape: Shape, region: Region) -> Iterator[Tile]:
    """The stretches of a tile to fill. Each element takes exactly one draw, so the stream can jump
    to the place of each stretch."""
    skipped = shape[1] - tile.shape[1]
    bits.advance(region[0].start * shape[1] + region[1].start)
    for run in tile if skipped else [tile]:
        yield run
        bits.advance(skipped)


@lru_cache(4)
def _round_tables(seed: int, length: int) -> Tile:
    side = math.isqrt(length - 1) + 1
    draws = _stream(seed, "permutation", length).random_raw((FEISTEL_ROUNDS, side))
    return (draws % np.uint64(side)).astype(np.int64)


def _enciphered(positions: Tile, tables: Tile) -> Tile:
    side = tables.shape[1]
    left, right = np.divmod(positions, side)
    for table in tables:
        left += table[right]
        left -= side * (left >= side)
        left, right = right, left
    cells: Tile = left * side + right
    return cells
