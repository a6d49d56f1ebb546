"""Least squares with an L2 penalty."""

from typing import Any, NamedTuple

from cumulon.algorithms._arguments import amount, choice, count, data_matrix, flag
from cumulon.algorithms._conjugate_gradients import conjugate_gradients
from cumulon.algorithms._guards import finite
from cumulon.language.functions import diag, where
from cumulon.language.linalg import lstsq, solve
from cumulon.language.loops import Iterated
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import eye, full, zeros
from cumulon.tiles.errors import BadValueError

MAX_DIRECT_SIDE = 2000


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
    tol: float = 1e-4,
    solver: str = "auto",
    expected_iter: int | None = None,
) -> RidgeResult:
    """Minimise |y - X @ coef.T - intercept|^2 + alpha |coef|^2, as scikit-learn's `Ridge` does.

    `y` is a vector, or has a column for each target.
    """
    X, dtype = data_matrix("X", X)
    targets = _targets(y, len(X))
    alpha, tol = amount("alpha", alpha), amount("tol", tol)
    max_iter = 1000 if max_iter is None else count("max_iter", max_iter)
    if choice("solver", solver, "auto", "cholesky", "sparse_cg") == "auto":
        solver = "cholesky" if min(X.shape) <= MAX_DIRECT_SIDE else "sparse_cg"

    if flag("fit_intercept", fit_intercept):
        mean, target_mean = X.mean(axis=0), targets.mean(axis=0)
        X, targets = X - mean, targets - target_mean
    if solver == "cholesky":
        solution = finite(_directly(X, targets, alpha), "X or y")
        solved = Iterated(solution, full((), 0), full((), True))
    else:
        diagonal = finite((X**2).sum(axis=0), "X") + alpha
        solved = conjugate_gradients(
            lambda v: X.T @ (X @ v) + alpha * v,
            finite(X.T @ targets, "X or y"),
            diagonal[:, None] if targets.ndim == 2 else diagonal,
            tol,
            max_iter,
            expected_iter,
        )
    weights = solved.state
    intercept = target_mean - mean @ weights if fit_intercept else zeros(())
    # As in scikit-learn, one column of targets gives a vector.
    coef = weights.ravel() if targets.shape[1:] == (1,) else weights.T
    return RidgeResult(coef.astype(dtype), intercept.astype(dtype), *solved[1:])


def _targets(y: Any, samples: int) -> Matrix:
    targets = asarray(y)
    if targets.shape[:1] != (samples,) or not targets.size:
        raise BadValueError(
            f"{user_line()}: y must have a value or a row for each of the {samples} rows of X, "
            f"not shape {targets.shape}"
        )
    return targets.astype(float)


def _directly(X: Matrix, targets: Matrix, alpha: float) -> Matrix:
    """By the normal equations of the shorter side."""
    rows, columns = X.shape
    if rows < columns:
        return X.T @ _solve(X @ X.T, alpha, targets)
    gram, right = X.T @ X, X.T @ targets
    if alpha:
        return _solve(gram, alpha, right)
    # With a unit diagonal, no column passes for rounding error because its units are small.
    scale = where(diag(gram) > 0, diag(gram), 1) ** -0.5
    return (scale * _solve(scale[:, None] * gram * scale, 0, (scale * right.T).T).T).T


def _solve(gram: Matrix, alpha: float, right: Matrix) -> Matrix:
    # Without a penalty the system may be singular.
    return solve(gram + alpha * eye(len(gram)), right) if alpha else lstsq(gram, right)[0]
