"""Centres columns within one pass.

A pass cannot know the mean, so it subtracts a *shift* that a few rows suggest, and the rest of the
mean comes out of the sums afterwards. That loses the digits by which the rest exceeds the spread,
so the sums also show whether the shift was good enough. Most columns need none, and then the pass
reads the tiles as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cumulon.plans.ir.expression import ONE_OR_MORE, Sized, entries
from cumulon.plans.operators.factorizations import Banded
from cumulon.plans.operators.row_passes import RowSum, RowWork, Shaped
from cumulon.tiles.grid import Shape, Tile
from cumulon.tiles.kernels.bands import Band, squared_lengths
from cumulon.tiles.sparse import as_dense

SAMPLE_ROWS = 128
MAX_SQUARED_OFFSET = 16
"""Over a column's variance. Up to this, taking the offset out of its sums loses four bits."""
MIN_MAGNITUDE = 1e-140
"""Below this, the square of a value's rounding error underflows, and soon its own square does."""
UNDERFLOW = f"has values too small to square (below {MIN_MAGNITUDE:g}); scale it up"
_TINY = 1e-200


def usual_shift(sample: Tile, spreads: float = 2) -> Tile:
    """Each column's median if that is so many `spreads` from zero, and otherwise 0. So a constant
    column becomes exactly zero, and one that is mostly zeros stays sparse."""
    median = np.sort(sample, axis=0)[len(sample) // 2]
    spread = np.sort(abs(sample - median), axis=0)[3 * len(sample) // 4]
    return np.where(abs(median) > spreads * spread, median, 0)


def magnitudes(band: Band, squares: Tile) -> Tile:
    """For each column, given its sum of squares: 0 if it is all zeros, 1 if it reaches
    `MIN_MAGNITUDE`, and otherwise a number so far below that any sum of them is too."""
    found = np.ones(len(squares))
    if (doubtful := np.flatnonzero(squares <= len(band) * MIN_MAGNITUDE**2)).size:
        strips = (abs(strip[:, doubtful]).max(axis=0) for _, strip in band.strips(0))
        largest = np.max([as_dense(strip) for strip in strips], axis=0)
        found[doubtful] = np.where(largest < MIN_MAGNITUDE, _TINY * (largest > 0), 1)
    return found


def require_no_underflow(sums: Tile, penalty: float = np.inf) -> None:
    """Takes the sums of `magnitudes`. Without a penalty a tiny column matters as much as any."""
    checked = sums if penalty < MIN_MAGNITUDE else sums.max()
    if ((checked > 0) & (checked < MIN_MAGNITUDE)).any():
        raise ValueError(f"X {UNDERFLOW}")


def require_finite_squares(squares: Tile) -> None:
    if not np.isfinite(squares).all():
        raise ValueError("X holds NaN, infinity or values too large to square")


def centred_gram(gram: Tile) -> tuple[Tile, Tile, Tile]:
    """From the Gram matrix of columns that end with one of ones: that of the others about their
    means, the means, and each mean that is too large for this to be accurate, or else 0."""
    count = gram[-1, -1]
    means = gram[-1, :-1] / (count or 1)
    centred = gram[:-1, :-1] - count * np.outer(means, means)
    is_far = count * means**2 > MAX_SQUARED_OFFSET * centred.diagonal()
    return centred, means, np.where(is_far, means, 0)


def with_centring(combinations: Tile, means: Tile) -> Tile:
    """With the coefficients of the column of ones that make each combination's mean zero."""
    return np.vstack([combinations, -means @ combinations])


def centred_products(products: Tile, means: Tile) -> Tile:
    """From products with columns that end with one of ones: those with the centred columns."""
    centred: Tile = products[:-1] - np.outer(means, products[-1])
    return centred


@dataclass(frozen=True)
class UsualShift(Shaped, Banded):
    """`usual_shift` of the rows of all operands."""

    spreads: float
    name = "usual_shift"
    operand_counts = ONE_OR_MORE

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        columns = operands[0][1]
        return [*((rows, columns) for rows, _ in operands), (1, columns)]

    def apply(self, *arrays: Tile) -> Tile:
        return usual_shift(np.vstack(arrays), self.spreads)[None]


@dataclass(frozen=True)
class ColumnMoments(RowSum):
    """Of a matrix less a shift: the columns' sums, sums of squares and `magnitudes`."""

    name = "column_moments"
    operand_counts = (2,)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return operands[0], (1, operands[0][1]), (3, operands[0][1])

    def add(self, total: Tile, bands: Sequence[Band], small: Sequence[Tile]) -> None:
        X, squares = bands[0].minus(small[0][0]), np.zeros(total.shape[1])
        for _, strip in X.strips(0):
            total[0] += np.ones(strip.shape[0]) @ strip
            squares += squared_lengths(strip, 0)
        total[1:] += squares, magnitudes(X, squares)

    def flops(self, operands: Sequence[Sized], result: Sized) -> float:
        return 4 * entries(operands[0])

    def row_work(self, operands: Sequence[Sized]) -> RowWork:
        return RowWork(1, 0)
