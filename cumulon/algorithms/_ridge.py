"""Least squares with an L2 penalty."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import (
    amount,
    choice,
    count,
    data_matrix,
    expected_count,
    flag,
)
from cumulon.algorithms._common.centring import (
    EPSILON,
    Centred,
    about_mean,
    about_zero,
    squared_rounding,
)
from cumulon.algorithms._common.conjugate_gradients import conjugate_gradients
from cumulon.algorithms._common.gram import gram_matrix, inverse_root
from cumulon.algorithms._common.guards import finite
from cumulon.algorithms._common.matching import matched
from cumulon.algorithms._common.operators import applied, squared_times
from cumulon.language.functions import diag, where
from cumulon.language.linalg import labelled
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import full, zeros
from cumulon.language.ufuncs import maximum, minimum, sqrt
from cumulon.plans.operators.fitting import Sort
from cumulon.tiles.errors import BadValueError

MAX_DIRECT_SIDE = 2000
MAX_WIDE_BY_COLUMNS = 500
"""Up to this many columns, their Gram matrix is cheap however few the rows."""
CG_MAX_ITER, CG_EXPECTED_ITER = 10_000, 100
SAFE_AMPLIFICATION, REFINEMENTS = 1e6, 3
"""A solution whose system magnifies rounding by more is corrected by its residual."""
HEAVY_RATIO = 1e4
"""Of a column's squared length to that of the others together."""
HEAVY_TOL, HEAVY_MAX_ITER = 1e-9, 100


class RidgeResult(NamedTuple):
    coef: Matrix
    intercept: Matrix
    n_iter: Matrix
    converged: Matrix


def ridge(
    X: Any,
    y: Any,
    alpha: float = 1.0,
    *,
    fit_intercept: bool = True,
    max_iter: int | None = None,
    tol: float = 1e-10,
    solver: str = "auto",
    expected_iter: int | None = None,
) -> RidgeResult:
    """Minimise |y - X @ coef.T - intercept|^2 + alpha |coef|^2, as scikit-learn's `Ridge` does.

    `y` is a vector, or has a column for each target.
    """
    X, dtype = data_matrix("X", table := asarray(X))
    given = matched(y := asarray(y), table, 0)
    rows, columns = X.shape
    if given.shape[:1] != (rows,) or not given.size:
        raise BadValueError(
            f"{user_line()}: y must have a value or a row for each of the {rows} rows of X, "
            f"not shape {given.shape}"
        )
    alpha, tol = amount("alpha", alpha), max(amount("tol", tol), float(np.finfo(dtype).eps))
    max_iter = CG_MAX_ITER if max_iter is None else count("max_iter", max_iter)
    expected = expected_count(expected_iter, CG_EXPECTED_ITER, max_iter)
    if choice("solver", solver, "auto", "cholesky", "sparse_cg") == "auto":
        solver = "cholesky" if min(X.shape) <= MAX_DIRECT_SIDE else "sparse_cg"

    Y = given.astype(float).reshape(rows, -1)
    if flag("fit_intercept", fit_intercept):
        data, targets = about_mean(X, "X"), about_mean(Y, "y")
    else:
        data, targets = about_zero(X), about_zero(Y)
    by_gradients = partial(_by_gradients, alpha=alpha, tol=tol, limits=(max_iter, expected))
    if solver == "cholesky" and columns <= max(rows, MAX_WIDE_BY_COLUMNS):
        solved = _by_columns(data, targets.matrix, alpha, dtype)
    elif solver == "cholesky":
        solved = _wide(data, targets.matrix, alpha, dtype, partial(_by_rows, alpha=alpha))
    elif columns < rows:
        squares = _squares(data, dtype)
        scales = where(squares > 0, 1 / (squares + alpha), 0)
        solved = by_gradients(data.matrix, targets.matrix, scales)
    else:
        solved = _wide(data, targets.matrix, alpha, dtype, by_gradients)

    weights = solved.state
    intercept = zeros(())
    if fit_intercept:
        intercept = (targets.centre - data.centre @ weights).reshape(given.shape[1:])
        intercept = labelled(intercept, *y.labels[1:])
    # As in scikit-learn, one column of targets gives a vector.
    coef = labelled(weights.T, y.labels[-1] if Y.shape[1] > 1 else None, table.labels[1])
    coef = coef[0] if Y.shape[1] == 1 else coef
    return RidgeResult(coef.astype(dtype), intercept.astype(dtype), *solved[1:])


def _squares(data: Centred, dtype: type) -> Matrix:
    """Each column's squared length, or 0 if it is constant but for rounding."""
    squares = finite((data.matrix**2).sum(axis=0), "X")
    rounding = squared_rounding(squares, data.centre, len(data.shifted), dtype)
    return where(squares > rounding, squares, 0)


def _by_columns(data: Centred, targets: Matrix, alpha: float, dtype: type) -> Iterated:
    """By the normal equations."""
    X = data.matrix
    gram = gram_matrix(X.T @ X)
    rounding = squared_rounding(diag(gram), data.centre, len(X), dtype)
    root = inverse_root(gram, lambda V: squared_times(X, V), alpha, rounding)
    rounds = where((diag(gram) @ root**2).sum() > SAFE_AMPLIFICATION, REFINEMENTS, 1)

    def step(old: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        weights, done = old
        downhill = X.T @ (targets - X @ weights) - alpha * weights
        return weights + squared_times(root.T, finite(downhill, "y")), done + 1

    start = zeros((X.shape[1], targets.shape[1])), full((), 0)
    weights, _ = iterate(step, start, REFINEMENTS, lambda _, new: new[1] >= rounds, 1).state
    return Iterated(weights, full((), 0), full((), True))


def _by_rows(X: Matrix, targets: Matrix, scales: Matrix, *, alpha: float) -> Iterated:
    """By the normal equations of the dual, which has an unknown for each row."""
    root = inverse_root(gram_matrix(X @ X.T), lambda V: squared_times(X.T, V), alpha, zeros(len(X)))
    weights = X.T @ +squared_times(root.T, finite(targets, "y"))
    return Iterated(weights, full((), 0), full((), True))


def _by_gradients(
    X: Matrix, targets: Matrix, scales: Matrix, *, alpha: float, tol: float, limits: tuple[int, int]
) -> Iterated:
    # Below this, the residual is the rounding of X.T @ targets.
    floor = EPSILON**2 * X.shape[1] * finite((targets**2).sum(axis=0), "y")
    solved = conjugate_gradients(
        lambda V: squared_times(X, V) + alpha * V,
        X.T @ targets,
        scales[:, None],
        lambda first: maximum(tol**2 * first, floor),
        *limits,
    )
    return solved._replace(state=solved.state[0])


def _wide(
    data: Centred,
    targets: Matrix,
    alpha: float,
    dtype: type,
    solve: Callable[[Matrix, Matrix, Matrix], Iterated],
) -> Iterated:
    """Many coefficients fit wide data, and their units decide between them, so the columns cannot
    all be brought to one length. Only those that would drown the rest are shrunk. That raises their
    penalty, which further rounds undo by measuring it from the last round's coefficients."""
    rows, columns = data.shifted.shape
    squares = _squares(data, dtype)
    rising = applied(Sort(), squares.shape, squares)
    # Centred rows span one dimension less than their number, and light columns must span one.
    light = rising[: columns - rows + 2].sum() + alpha
    most = HEAVY_RATIO * maximum(light, where(rising > 0, rising, rising[-1]).min())
    kept = where(squares > most, most / squares, 1)
    shrinking = where(squares > 0, sqrt(kept), 0)
    X = data.times(shrinking)
    scales = where(squares > 0, 1 / (minimum(rising[-1], most) + alpha), 0)

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        prior = (1 - kept)[:, None] * old[0]
        moves, n_iter, converged = solve(X, targets - X @ prior, scales)
        return prior + moves, old[1] + n_iter, converged

    def is_settled(old: tuple[Matrix, ...], new: tuple[Matrix, ...]) -> Matrix:
        moved = (most * (1 - kept)) @ (new[0] - old[0]) ** 2
        return (moved <= HEAVY_TOL**2 * (targets**2).sum(axis=0)).all() | ~new[2]

    start = zeros((columns, targets.shape[1])), full((), 0), full((), False)
    (weights, n_iter, converged), _, settled = iterate(step, start, HEAVY_MAX_ITER, is_settled, 1)
    return Iterated(shrinking[:, None] * weights, n_iter, converged & settled)
