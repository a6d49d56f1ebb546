"""Solving with X.T @ X, and X's axes, about as accurately as by a QR of X.

They cost the Gram matrix and one thin pass over X, and more passes only for columns that the others
almost explain. `plans/operators/gram_factors.py` has the method.
"""

from collections.abc import Callable

from cumulon.algorithms._common.guards import require
from cumulon.language.building import apply_operator
from cumulon.language.functions import diag
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange, zeros
from cumulon.language.ufuncs import isfinite
from cumulon.plans.operators.gram_factors import (
    FinishAxes,
    FinishInverse,
    Kind,
    SplitForAxes,
    SplitForSolving,
)

COLUMNS_PER_WEAK_SLOT, MAX_WEAK_SLOTS = 32, 16
"""A pass over X handles one weak column per 32 columns, so the first adds an eighth to the cost."""


def gram_times(X: Matrix, V: Matrix) -> Matrix:
    """X.T @ (X @ V), in that order: X.T @ X would round away X's small singular values."""
    # The compiler reorders no product across an element-wise step.
    return X.T @ +(X @ V)


def gram_matrix(product: Matrix) -> Matrix:
    """`product`, but the run fails if it is not finite."""
    message = "X holds NaN, infinity or values too large to square"
    return require(product, isfinite(product), message)


def inverse_root(
    gram: Matrix, times: Callable[[Matrix], Matrix], penalty: float, rounding: Matrix
) -> Matrix:
    """F, such that F @ F.T inverts `gram` + `penalty` on the span of X's rows.

    `times(V)` is X.T @ (X @ V). A direction in which X varies no more than its columns' squared
    `rounding` explains is left out.
    """
    side = len(gram)
    split = apply_operator(SplitForSolving(penalty), (side + 2, side), gram, rounding)
    operands = split, _weak_products(split, times), diag(gram), rounding
    return apply_operator(FinishInverse(penalty), gram.shape, *operands)


def principal_axes(X: Matrix, rank: int) -> tuple[Matrix, Matrix]:
    """The leading singular values and right vectors of a tall matrix."""
    gram, side = gram_matrix(X.T @ X), X.shape[1]
    split = apply_operator(SplitForAxes(rank), (side + 2, side), gram)
    products = _weak_products(split, lambda V: gram_times(X, V))
    packed = apply_operator(FinishAxes(), (side + 1, side), split, products, diag(gram))
    return packed[side, :rank], packed[:rank]


def _weak_products(split: Matrix, times: Callable[[Matrix], Matrix]) -> Matrix:
    side = split.shape[1]
    slots = min(1 + side // COLUMNS_PER_WEAK_SLOT, MAX_WEAK_SLOTS)
    first, end = ((split[-1] <= int(kind)).sum() for kind in (Kind.STRONG, Kind.WEAK))

    def step(old: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        products, start = old
        picks = (arange(side)[:, None] == start + arange(slots)).astype(float)
        return products + times(split[:side] @ picks) @ picks.T, start + slots

    start = zeros((side, side)), first
    products: Matrix = iterate(step, start, side, lambda _, new: new[1] >= end, 1).state[0]
    return products
