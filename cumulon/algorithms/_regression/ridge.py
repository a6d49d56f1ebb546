"""Least squares with an L2 penalty."""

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
from cumulon.algorithms._common.centring import centre_on_mean, uncentred
from cumulon.algorithms._common.conjugate_gradients import MAX_ITER
from cumulon.algorithms._common.fitted import Fitted, new_rows
from cumulon.algorithms._common.guards import require_no_underflow
from cumulon.algorithms._common.passes import fit_by_gram, is_narrow
from cumulon.algorithms._regression.ridge_solvers import (
    Columns,
    Stopping,
    solve_primal,
    solve_tall,
    solve_wide,
)
from cumulon.language.building import with_labels
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import full, zeros
from cumulon.plans.operators.estimators.gram_fits import RidgeStep
from cumulon.tiles.errors import BadValueError

MAX_DIRECT_SIDE = 2000
MAX_WIDE_BY_COLUMNS = 500
"""Up to this many columns, their Gram matrix is cheap however few the rows."""
EXPECTED_ITER = 100


class _Fields(NamedTuple):
    coef: Matrix
    intercept: Matrix
    n_iter: Matrix
    converged: Matrix


class RidgeResult(Fitted, _Fields):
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

    def predict(self, X: Any) -> Matrix:
        """The targets that the model gives the rows of X.

        Examples
        --------
        >>> cm.algorithms.ridge([[0], [1], [2]], [1, 3, 5], alpha=0).predict([[10]]).compute()
        array([21.])
        """
        coef = self._lazy("coef")
        return new_rows("X", X, coef) @ coef.T + self._lazy("intercept")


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
        "sparse_cg" stops when the residual has shrunk by this factor, and the predictions are
        right to its square root.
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
    epsilon = float(np.finfo(dtype).eps)
    alpha, tol = non_negative("alpha", alpha), max(non_negative("tol", tol), epsilon)
    max_iter, must_converge = iteration_limit(max_iter, MAX_ITER, tol)
    expected = expected_iterations(expected_iter, EXPECTED_ITER, max_iter)
    if choice("solver", solver, "auto", "cholesky", "sparse_cg") == "auto":
        solver = "cholesky" if min(X.shape) <= MAX_DIRECT_SIDE else "sparse_cg"
    stopping = None if solver == "cholesky" else Stopping(tol, max_iter, expected, must_converge)
    fit_intercept = boolean("fit_intercept", fit_intercept)

    Y = given.reshape(rows, -1)
    targets = Y.shape[1]
    is_primal = stopping is None and columns <= max(rows, MAX_WIDE_BY_COLUMNS)
    if is_primal and is_narrow(columns + targets):
        step = RidgeStep(columns, rows, alpha, fit_intercept, epsilon)
        field = fit_by_gram([table.drop_labels(), Y], step, fit_intercept)
        coef, offsets = field("answer")[:targets, :columns], field("summary")[:targets]
        fit = _Fields(coef, offsets, full((), 0), full((), True))
    else:
        fit = _fit_by_products(X, Y.astype(float), alpha, fit_intercept, epsilon, stopping)

    intercept = zeros(())
    if fit_intercept:
        intercept = with_labels(fit.intercept.reshape(given.shape[1:]), *y.labels[1:])
    # As in scikit-learn, one column of targets gives a vector.
    coef = with_labels(fit.coef, y.labels[-1] if targets > 1 else None, table.labels[1])
    coef = coef[0] if targets == 1 else coef
    return RidgeResult(coef.astype(dtype), intercept.astype(dtype), fit.n_iter, fit.converged)


def _fit_by_products(
    X: Matrix, Y: Matrix, alpha: float, centres: bool, epsilon: float, stopping: Stopping | None
) -> _Fields:
    """For any number of columns. Without `stopping`, the solver is direct."""
    rows, columns = X.shape
    if centres:
        data, targets = centre_on_mean(X, "X"), centre_on_mean(Y, "y")
    else:
        data, targets = uncentred(X), uncentred(Y)
    data = data.check_underflow(X, alpha)
    is_primal = stopping is None and columns <= max(rows, MAX_WIDE_BY_COLUMNS)
    if not is_primal:
        # The other solvers' stop conditions square y.
        shift = require_no_underflow(data.shift, abs(targets.shifted).max(axis=0), "y")
        data = data._replace(shift=shift)
    if is_primal:
        solved = solve_primal(data, targets.matrix, alpha, epsilon)
    elif stopping and columns < rows:
        solved = solve_tall(Columns.of(data, epsilon), targets.matrix, alpha, stopping)
    else:
        solved = solve_wide(Columns.of(data, epsilon), targets.matrix, alpha, stopping)
    return _Fields(solved.state.T, targets.centre - data.centre @ solved.state, *solved[1:])
