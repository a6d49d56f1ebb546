"""The values at a few ranks of each long column, by radix selection.

A search has a row for each rank's digits so far, and then a row for each rank among the values that
start with those. Each pass over the columns settles one more digit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.plans.ir.expression import Expression
from cumulon.plans.ir.leaves import Full
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.gather import Axis, Frame
from cumulon.plans.operators.ordering.summaries import Summary
from cumulon.plans.operators.selections import stack
from cumulon.plans.operators.tilewise import cast, transpose
from cumulon.tiles.grid import Tile
from cumulon.tiles.kernels.ordering.digits import count_digits, from_ordered_bits, next_digits
from cumulon.tiles.sparse import AnyTile

MAX_COUNTS = 2**21
"""Up to so many counts in all, longer digits save passes."""
_BITS = np.dtype(np.uint64)


@dataclass(frozen=True)
class DigitCounts(Summary[Tile]):
    """How often each digit occurs after each of a search's prefixes. The highest digit has none."""

    shift: int
    digit_bits: int
    prefixes: int

    @property
    def merge(self) -> str:
        return "add"

    @property
    def other_axes(self) -> Sequence[tuple[Axis, Axis]]:
        return [(Axis.WHOLE, Axis.COLUMNS)] if self.prefixes else []

    @property
    def column_bytes(self) -> float:
        return 2 * 8 * (max(self.prefixes, 1) << self.digit_bits)

    @property
    def element_operations(self) -> float:
        return 3 + self.prefixes if self.prefixes else 8

    def start(self, frame: Frame, columns: slice) -> Tile:
        shape = max(self.prefixes, 1), 2**self.digit_bits, columns.stop - columns.start
        return np.zeros(shape, np.int64)

    def add(self, state: Tile, rows: slice, blocks: Sequence[AnyTile]) -> None:
        count_digits(state, blocks[0], blocks[1] if self.prefixes else None, self.shift)

    def finish(self, state: Tile) -> Tile:
        return state.reshape(-1, state.shape[2]).astype(float)


@dataclass(frozen=True)
class NextDigits(Banded):
    """Takes the transposes of the counts and of the search. The last digit gives the values."""

    digit_bits: int
    value_dtype: str | None
    name = "next_digits"

    def apply(self, *arrays: Tile) -> Tile:
        counts = arrays[0].reshape(len(arrays[0]), -1, 2**self.digit_bits)
        prefixes, ranks = next_digits(counts, *np.hsplit(arrays[1], 2))
        if self.value_dtype:
            return from_ordered_bits(prefixes, np.dtype(self.value_dtype))
        return np.hstack([prefixes, ranks])

    def _dtypes(self, frame: Frame) -> list[np.dtype[Any]]:
        return [operand.dtype for operand in frame.operands]


def select_ranks(expr: Expression, ranks: Expression, origin: str) -> Expression:
    """`ranks` has some rows, with a rank from 0 for each column of `expr`."""
    wanted, columns = ranks.shape
    left = 8 * expr.dtype.itemsize
    most_bits = next((bits for bits in (16, 11) if wanted * columns << bits <= MAX_COUNTS), 8)
    nothing = Expression(Full(0), (), ranks.shape, _BITS, origin)
    search, prefixes = stack([nothing, cast(ranks, _BITS, origin)], origin), 0
    while left:
        bits = min(most_bits, left)
        left -= bits
        op, rows = DigitCounts("digit_counts", left, bits, prefixes), max(prefixes, 1) << bits
        operands = (expr, search) if prefixes else (expr,)
        counts = Expression(op, operands, (rows, columns), np.dtype(float), origin)
        bands = min(-(-(wanted * columns << bits) // MAX_COUNTS), columns)
        step = NextDigits(bits, None if left else expr.dtype.name, bands=bands)
        width, dtype = (2 * wanted, _BITS) if left else (wanted, expr.dtype)
        inputs = transpose(counts), transpose(search)
        search = transpose(Expression(step, inputs, (columns, width), dtype, origin))
        prefixes = wanted
    return search
