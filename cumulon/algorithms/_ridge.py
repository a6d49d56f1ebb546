"""Least squares with an L2 penalty."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common.arguments import (
    align_by_ids,
    boolean,
    choice,
    data_matrix,
    expected_iterations,
    iteration_limit,
    non_negative,
)
from cumulon.algorithms._common.centring import (
    EPSILON,
    Centred,
    centre_on_mean,
    squared_rounding,
    uncentred,
)
from cumulon.algorithms._common.conjugate_gradients import conjugate_gradients
from cumulon.algorithms._common.gram import gram_matrix, gram_times, inverse_root
from cumulon.algorithms._common.guards import (
    require_converged,
    require_finite,
    require_no_underflow,
)
from cumulon.algorithms._common.rotation import Rotated, Rotation, rotate_longest
from cumulon.language.building import apply_operator, with_labels
from cumulon.language.functions import diag, where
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
"""A column is heavy if its squared length is this many times that of the others together."""
HEAVY_TOL, HEAVY_MAX_ITER = 1e-9, 100


class RidgeResult(NamedTuple):
    """The lazy result of `ridge`.

    Attributes
    ----------
    coef, intercept : Matrix
        The weights and the offset. With several targets, a row and an offset for each.
    n_iter, converged : Matrix
        The iterations of conjugate gradients, if any, and whether the solver converged.

    Examples
    --------
    >>> cm.algorithms.ridge(np.eye(3), np.ones((3, 2))).coef.shape
    (2, 3)
    """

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

    Parameters
    ----------
    X : array_like
        A sample in each row. It may be lazy or sparse.
    y : array_like
        A vector, or a column for each target.
    alpha : float
        The strength of the penalty. It may be 0.
    fit_intercept : bool
        Whether to fit an offset, which is not penalised.
    max_iter : int, optional
        The run warns if "sparse_cg" does not converge in so many iterations. By default it fails
        after 10,000.
    tol : float
        "sparse_cg" stops when the residual has shrunk by this factor.
    solver : {"auto", "cholesky", "sparse_cg"}
        "auto" is "cholesky" if the shorter side is at most 2,000.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default 100.

    Returns
    -------
    RidgeResult

    Examples
    --------
    >>> result = cm.algorithms.ridge([[0], [1], [2]], [1, 3, 5], alpha=0)
    >>> result.coef.compute()
    array([2.])
    """
    X, dtype = data_matrix("X", table := asarray(X))
    given = align_by_ids(y := asarray(y), table, 0)
    rows, columns = X.shape
    if given.shape[:1] != (rows,) or not given.size:
        raise BadValueError(
            f"{user_line()}: y must have a value or a row for each of the {rows} rows of X, "
            f"not shape {given.shape}"
        )
    alpha, tol = (
        non_negative("alpha", alpha),
        max(non_negative("tol", tol), float(np.finfo(dtype).eps)),
    )
    max_iter, must_converge = iteration_limit(max_iter, CG_MAX_ITER, tol)
    expected = expected_iterations(expected_iter, CG_EXPECTED_ITER, max_iter)
    if choice("solver", solver, "auto", "cholesky", "sparse_cg") == "auto":
        solver = "cholesky" if min(X.shape) <= MAX_DIRECT_SIDE else "sparse_cg"

    Y = given.astype(float).reshape(rows, -1)
    if boolean("fit_intercept", fit_intercept):
        data, targets = centre_on_mean(X, "X"), centre_on_mean(Y, "y")
    else:
        data, targets = uncentred(X), uncentred(Y)
    data = data.check_underflow(X, alpha)
    is_primal = solver == "cholesky" and columns <= max(rows, MAX_WIDE_BY_COLUMNS)
    if not is_primal:
        # The other solvers' stop conditions square y.
        shift = require_no_underflow(data.shift, abs(targets.shifted).max(axis=0), "y")
        data = data._replace(shift=shift)
    solve_by_cg = partial(_solve_by_cg, alpha=alpha, tol=tol, limits=(max_iter, expected))
    if is_primal:
        solved = _solve_primal(data, targets.matrix, alpha, dtype)
        weights = solved.state
    else:
        squares = require_finite((data.matrix**2).sum(axis=0), "X")
        rotation = rotate_longest(
            data, squares, squared_rounding(squares, data.centre, rows, dtype)
        )
        if solver == "cholesky":
            solved = _solve_wide(rotation, targets.matrix, alpha, partial(_solve_dual, alpha=alpha))
        elif columns < rows:
            scales = where(rotation.squares > 0, 1 / (rotation.squares + alpha), 0)
            solved = solve_by_cg(rotation.matrix, targets.matrix, scales)
        else:
            solved = _solve_wide(rotation, targets.matrix, alpha, solve_by_cg)
        weights = rotation.undo(solved.state.T).T
        if must_converge:
            (weights,) = require_converged([weights], solved.converged, "ridge")

    intercept = zeros(())
    if fit_intercept:
        intercept = (targets.centre - data.centre @ weights).reshape(given.shape[1:])
        intercept = with_labels(intercept, *y.labels[1:])
    # As in scikit-learn, one column of targets gives a vector.
    coef = with_labels(weights.T, y.labels[-1] if Y.shape[1] > 1 else None, table.labels[1])
    coef = coef[0] if Y.shape[1] == 1 else coef
    return RidgeResult(coef.astype(dtype), intercept.astype(dtype), *solved[1:])


def _solve_primal(data: Centred, targets: Matrix, alpha: float, dtype: type) -> Iterated:
    """Solves the normal equations."""
    X = data.matrix
    gram = gram_matrix(X.T @ X)
    rounding = squared_rounding(diag(gram), data.centre, len(X), dtype)
    root = inverse_root(gram, lambda V: gram_times(X, V), alpha, rounding)
    rounds = where((diag(gram) @ root**2).sum() > SAFE_AMPLIFICATION, REFINEMENTS, 1)

    def step(old: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        weights, done = old
        descent = X.T @ (targets - X @ weights) - alpha * weights
        return weights + gram_times(root.T, require_finite(descent, "y")), done + 1

    start = zeros((X.shape[1], targets.shape[1])), full((), 0)
    weights, _ = iterate(step, start, REFINEMENTS, lambda _, new: new[1] >= rounds, 1).state
    return Iterated(weights, full((), 0), full((), True))


def _solve_dual(X: Rotated, targets: Matrix, scales: Matrix, *, alpha: float) -> Iterated:
    """Solves the normal equations of the dual, which has an unknown for each row."""
    gram = gram_matrix(X.gram_of_rows())
    root = inverse_root(gram, lambda V: X.times(X.transposed_times(V)), alpha, zeros(len(gram)))
    weights = X.transposed_times(gram_times(root.T, require_finite(targets, "y")))
    return Iterated(weights, full((), 0), full((), True))


def _solve_by_cg(
    X: Rotated,
    targets: Matrix,
    scales: Matrix,
    *,
    alpha: float,
    tol: float,
    limits: tuple[int, int],
) -> Iterated:
    # Below this, the residual is the rounding of X.T @ targets.
    floor = EPSILON**2 * len(X.scales) * require_finite((targets**2).sum(axis=0), "y")
    solved = conjugate_gradients(
        lambda V: X.gram_times(V) + alpha * V,
        X.transposed_times(targets),
        scales[:, None],
        lambda first: maximum(tol**2 * first, floor),
        *limits,
    )
    return solved._replace(state=solved.state[0])


def _solve_wide(
    rotation: Rotation,
    targets: Matrix,
    alpha: float,
    solve: Callable[[Rotated, Matrix, Matrix], Iterated],
) -> Iterated:
    """Many coefficients fit wide data, and their units decide between them, so the columns cannot
    all be brought to one length. Only those that would drown the rest are shrunk. That raises their
    penalty, which further rounds undo by measuring it from the last round's coefficients."""
    squares = rotation.squares
    rows, columns = len(targets), len(squares)
    ascending = apply_operator(Sort(), squares.shape, squares)
    # Centred rows span one dimension less than their number, and light columns must span one.
    light = ascending[: columns - rows + 2].sum() + alpha
    max_square = HEAVY_RATIO * maximum(light, where(ascending > 0, ascending, ascending[-1]).min())
    kept = where(squares > max_square, max_square / squares, 1)
    shrinking = where(squares > 0, sqrt(kept), 0)
    X = rotation.matrix.scaled(shrinking)
    scales = where(squares > 0, 1 / (minimum(ascending[-1], max_square) + alpha), 0)

    def step(old: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        prior = (1 - kept)[:, None] * old[0]
        moves, n_iter, converged = solve(X, targets - X.times(prior), scales)
        return prior + moves, old[1] + n_iter, converged

    def is_settled(old: tuple[Matrix, ...], new: tuple[Matrix, ...]) -> Matrix:
        moved = (max_square * (1 - kept)) @ (new[0] - old[0]) ** 2
        return (moved <= HEAVY_TOL**2 * (targets**2).sum(axis=0)).all() | ~new[2]

    start = zeros((columns, targets.shape[1])), full((), 0), full((), False)
    (weights, n_iter, converged), _, settled = iterate(step, start, HEAVY_MAX_ITER, is_settled, 1)
    return Iterated(shrinking[:, None] * weights, n_iter, converged & settled)
