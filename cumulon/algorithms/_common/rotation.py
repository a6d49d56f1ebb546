"""Separates long columns that are almost equal, such as two timestamps of one event.

Scaling them to one length would shrink their difference to nothing. So they are first rotated into
orthogonal columns, which changes neither the predictions nor the length of the coefficients.
"""

from typing import NamedTuple

from cumulon.algorithms._common.centring import Centred
from cumulon.algorithms._common.gram import gram_times
from cumulon.algorithms._common.subspace import graded_svd
from cumulon.language.building import apply_operator
from cumulon.language.functions import concat, where
from cumulon.language.linalg import qr
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange
from cumulon.plans.operators.fitting import SortOrder
from cumulon.plans.operators.gram_factors import ROUNDING

MAX_ROTATED = 8
"""Only so many of the longest columns are rotated, as each costs a pass over the data."""
CANCELLED_SHARE = 1e-3
"""They are left alone unless a mixture of them keeps less than this share of its squared length."""
MAX_SQUARE_RATIO = 1e8
"""Columns of another scale are left alone too, or the rounding of long ones would mix with them."""


class Rotated(NamedTuple):
    """A centred matrix with `block` in the place of some columns, and each other one scaled."""

    data: Centred
    scales: Matrix
    """0 for the columns that `block` replaces."""
    block: Matrix
    picks: Matrix
    """A unit column for the place of each column of `block`."""

    def scaled(self, scales: Matrix) -> "Rotated":
        return self._replace(scales=self.scales * scales, block=self.block * (scales @ self.picks))

    def times(self, V: Matrix) -> Matrix:
        # The compiler reorders no product across an element-wise step.
        others = self.data.matrix @ +(self.scales[:, None] * V)
        return others + self.block @ +(self.picks.T @ V)

    def transposed_times(self, R: Matrix) -> Matrix:
        others = self.scales[:, None] * (self.data.matrix.T @ +R)
        return others + self.picks @ +(self.block.T @ +R)

    def gram_times(self, V: Matrix) -> Matrix:
        """`transposed_times(times(V))`. All but one pass over the data can leave a loop."""
        crossed = self.scales[:, None] * (self.data.matrix.T @ self.block)
        half = crossed + self.picks @ +(self.block.T @ self.block) / 2
        left, right = concat([half, self.picks], axis=1), concat([self.picks, half], axis=1)
        others = gram_times(self.data.matrix, self.scales[:, None] * V)
        return self.scales[:, None] * others + left @ +(right.T @ V)

    def gram_of_rows(self) -> Matrix:
        others = self.data.times(self.scales)
        return others @ others.T + self.block @ self.block.T


class Rotation(NamedTuple):
    matrix: Rotated
    squares: Matrix
    """Each of its columns' squared length, or 0 if the column is only rounding."""
    axes: Matrix

    def undo(self, rows: Matrix) -> Matrix:
        """From a vector or rows of coefficients, those of the columns as they were."""
        return self._turn(rows, self.axes.T)

    def apply(self, rows: Matrix) -> Matrix:
        return self._turn(rows, self.axes)

    def _turn(self, rows: Matrix, axes: Matrix) -> Matrix:
        _, others, _, picks = self.matrix
        return rows * others + +(rows @ picks) @ +(axes @ picks.T)


def rotate_longest(data: Centred, squares: Matrix, rounding: Matrix) -> Rotation:
    """`squares` and `rounding` have each column's squared length and squared rounding error."""
    count = min(MAX_ROTATED, *data.shifted.shape)
    squares = where(squares > rounding, squares, 0)
    longest = apply_operator(SortOrder(), squares.shape, -squares)[:count]
    picks = (arange(len(squares))[:, None] == longest).astype(float)
    sizes = squares @ picks, where(squares > 0, rounding, 0) @ picks
    block = where(sizes[0] > 0, data.matrix @ picks, 0)
    factor = qr(block, "r")
    _, kept, mixed = _mixtures(factor, *sizes)
    scale = where((kept > 0) & (kept < CANCELLED_SHARE * mixed), mixed, 0).max()

    # Move the columns of that scale to the front, and drop the rest.
    is_too_long = sizes[0] >= MAX_SQUARE_RATIO * scale
    is_rotated = ~is_too_long & (sizes[0] > scale / MAX_SQUARE_RATIO)
    is_place = arange(count)[:, None] == is_too_long.sum() + arange(count)
    moves = (is_rotated[:, None] & is_place).astype(float)
    axes, kept, _ = _mixtures(factor @ moves, *(size @ moves for size in sizes))
    picks = picks @ moves
    others = 1 - picks.sum(axis=1)
    rotated = Rotated(data, others, where(kept > 0, block @ (moves @ axes), 0), picks)
    return Rotation(rotated, others * squares + picks @ kept, axes)


def _mixtures(factor: Matrix, squares: Matrix, rounding: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The orthogonal mixtures of some columns; each one's squared length, or 0 if that is only
    rounding; and the squared length that it would have if nothing cancelled."""
    _, lengths, directions = graded_svd(factor)
    mixed = directions**2 @ squares
    noise = ROUNDING**2 * mixed + directions**2 @ rounding
    return directions.T, where(lengths**2 > noise, lengths**2, 0), mixed
