"""Sums and products of integers that are exact in any order.

Only the total must fit its dtype. So whether a run overflows depends neither on its tiles nor on
how its partial results are grouped.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from cumulon.tiles.kernels.integers import magnitude, overflow
from cumulon.tiles.kernels.sparse_products import sparse_sum
from cumulon.tiles.memory_limit import hold
from cumulon.tiles.sparse import AnyTile, as_dense, is_sparse, region_of

DIGIT_BITS = 16
DIGITS = 10
"""Enough for 2**31 products of two 64-bit integers."""
_LOW_BITS = 2**DIGIT_BITS - 1
_INT64 = np.dtype(np.int64)

Kernel = Callable[..., AnyTile]
"""Takes tiles and then a dtype, in which it sums their elements or products of them."""


class ExactSum:
    """One tile of a sum. It stays in its own dtype while bounds show that it fits, and holds any
    other terms as long integers: a tile for each digit."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype, self._largest = dtype, int(np.iinfo(dtype).max)
        self._fitting: AnyTile | None = None
        self._bound = 0
        self._digits: dict[int, AnyTile] = {}

    def add_terms(self, kernel: Kernel, tiles: list[AnyTile], count: int) -> None:
        """Add what `kernel` makes of one or two tiles: at most `count` terms for each element."""
        bound = count
        for tile in tiles:
            bound *= magnitude(tile)
        if bound < 2**63:
            self.add(kernel(*tiles, self._dtype if bound <= self._largest else _INT64), bound)
        elif len(tiles) == 1:
            for place, digit in enumerate(_split(tiles[0])):
                self._add_long(kernel(digit, _INT64), place)
        else:
            right_digits = list(_split(tiles[1]))
            for left_place, left in enumerate(_split(tiles[0])):
                for place, right in enumerate(right_digits, left_place):
                    self._add_long(kernel(left, right, _INT64), place)

    def add(self, tile: AnyTile, bound: int | None = None) -> None:
        """The tile is left as it was. For an unsigned sum, none of it is negative."""
        if bound is None or self._bound + bound > self._largest:
            bound = magnitude(tile)
        if self._fitting is not None and self._bound + bound > self._largest:
            self._bound = magnitude(self._fitting)
        if self._bound + bound > self._largest:
            self._add_long(tile, 0)
            return
        self._bound += bound
        total = self._fitting
        self._fitting = _plus(total, tile.astype(self._dtype, copy=total is None))

    def add_partial(self, tile: AnyTile) -> None:
        """Add what `partial` has returned."""
        if tile.dtype.kind != "f":
            self.add(tile)
            return
        rows, columns = tile.shape[0] // DIGITS, slice(0, tile.shape[1])
        for place in range(DIGITS):
            digit = region_of(tile, (slice(place * rows, (place + 1) * rows), columns))
            self._add_long(digit.astype(np.int64), place)

    def total(self) -> AnyTile:
        if (tile := self._in_dtype()) is None:
            raise overflow("a sum or a matrix product", self._dtype)
        return tile

    def partial(self, flipped: bool = False) -> AnyTile:
        """The sum so far, or its transpose. If it does not fit, its digits, one below the other:
        as real numbers, which tells them from a sum that does."""
        if (tile := self._in_dtype()) is not None:
            return tile.T.copy() if flipped else tile
        digits = [(d.T if flipped else d).astype(np.float32) for d in _carried(self._digits)]
        if not all(map(is_sparse, digits)):
            return np.vstack(list(map(as_dense, digits)))
        from scipy.sparse import vstack

        return vstack([digit.tocoo() for digit in digits])

    def _add_long(self, tile: AnyTile, place: int) -> None:
        for at, digit in enumerate(_split(tile), place):
            self._digits[at] = _plus(self._digits.get(at), digit)

    def _in_dtype(self) -> AnyTile | None:
        if not self._digits:
            return self._fitting
        if self._fitting is not None:
            self._add_long(self._fitting, 0)
            self._fitting, self._bound = None, 0
        shifted = (
            _mapped(digit, np.left_shift, place * DIGIT_BITS)
            for place, digit in sorted(self._digits.items())
        )
        wrapped = reduce(_plus, shifted).astype(self._dtype)
        # It is the true value if nothing is left of the sum once it is taken away.
        rest = {place: digit.copy() for place, digit in self._digits.items()}
        for place, digit in enumerate(_split(wrapped)):
            rest[place] = _plus(rest.get(place), -digit)
        return None if any(map(magnitude, _carried(rest))) else wrapped


def _split(tile: AnyTile) -> Iterator[AnyTile]:
    """Its digits as int64, least significant first. The last one has the sign."""
    rest = tile if tile.dtype == np.uint64 else tile.astype(np.int64)
    while magnitude(rest) > _LOW_BITS:
        yield _mapped(rest, np.bitwise_and, _LOW_BITS).astype(np.int64, copy=False)
        rest = _mapped(rest, np.right_shift, DIGIT_BITS)
    yield rest.astype(np.int64)


def _carried(digits: dict[int, AnyTile]) -> Iterator[AnyTile]:
    """Exactly `DIGITS` digits of the same number, each within its range."""
    carry = _mapped(digits[0], np.multiply, 0)
    for place in range(DIGITS):
        carry = _plus(carry, digits[place]) if place in digits else carry
        yield _mapped(carry, np.bitwise_and, _LOW_BITS) if place < DIGITS - 1 else carry
        carry = _mapped(carry, np.right_shift, DIGIT_BITS)


def _mapped(tile: AnyTile, ufunc: np.ufunc, number: int) -> AnyTile:
    """A new tile. The ufunc must leave zero as it is."""
    if not is_sparse(tile):
        return ufunc(tile, number)
    tile = tile.copy()
    ufunc(tile.data, number, out=tile.data)
    return tile


def _plus(total: AnyTile | None, tile: AnyTile) -> AnyTile:
    """Adds in place, once the total is dense."""
    if total is None:
        return hold(tile)
    if not is_sparse(total):
        return np.add(total, as_dense(tile), out=total)
    return hold(sparse_sum(total, tile) if is_sparse(tile) else as_dense(total) + tile)
