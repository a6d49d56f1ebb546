"""Logistic regression for two classes, by Newton's method with a line search."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._common import conjugate_gradients as cg
from cumulon.algorithms._common.arguments import (
    align_by_ids,
    boolean,
    choice,
    data_matrix,
    expected_iterations,
    iteration_limit,
    non_negative,
    vector,
)
from cumulon.algorithms._common.guards import (
    MORE_ITERATIONS,
    require,
    require_converged,
    warn_if_positive,
)
from cumulon.algorithms._common.passes import is_narrow
from cumulon.algorithms._regression.logistic_solvers import (
    Problem,
    fit_by_products,
    fit_narrow,
    hessian_share,
    quasi_newton_passes,
)
from cumulon.language.building import with_labels
from cumulon.language.functions import concat
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.tiles.errors import BadValueError

MAX_ITER, EXPECTED_ITER = 1000, 10
MAX_ITER_WITHOUT_TOL = 100
SOLVERS = "auto", "newton-cholesky", "newton-cg"


class LogisticResult(NamedTuple):
    """The lazy result of `logistic_regression`.

    Attributes
    ----------
    coef, intercept : Matrix
        The weights, of shape (1, features), and the offset, of shape (1,).
    classes : Matrix
        The two labels, the positive one last.
    n_iter, converged : Matrix
        The number of iterations, and whether they met the tolerance.

    Examples
    --------
    >>> cm.algorithms.logistic_regression(np.eye(2), [7, 3]).classes.compute()
    array([3, 7])
    """

    coef: Matrix
    intercept: Matrix
    classes: Matrix
    n_iter: Matrix
    converged: Matrix


def logistic_regression(
    X: Any,
    y: Any,
    *,
    C: float = 1.0,
    fit_intercept: bool = True,
    tol: float = 1e-4,
    max_iter: int | None = None,
    solver: str = "auto",
    expected_iter: int | None = None,
) -> LogisticResult:
    """Minimise C * log loss + |coef|^2 / 2, as scikit-learn's `LogisticRegression` does.

    Parameters
    ----------
    X : array_like
        A sample in each row. It may be lazy or sparse.
    y : array_like
        One of two numbers for each sample. The larger is the positive class.
    C : float
        The inverse of the penalty's strength.
    fit_intercept : bool
        Whether to fit an offset, which is not penalised.
    tol : float
        The limit on a step's change to any log-odds, relative to one plus their size.
    max_iter : int, optional
        The run warns if this many Newton steps do not converge. By default it fails after 1,000.
    solver : {"auto", "newton-cholesky", "newton-cg"}
        Up to 1,024 features, "auto" saves on Hessians where that is cheaper: it samples rows for
        them, or first tries L-BFGS. Beyond, it uses conjugate gradients.
    expected_iter : int, optional
        The iterations that cost estimates assume; by default 10.

    Returns
    -------
    LogisticResult

    Examples
    --------
    >>> result = cm.algorithms.logistic_regression([[-2], [-1], [1], [2]], [0, 0, 1, 1])
    >>> result.coef.compute().round(2)
    array([[1.01]])
    """
    X, dtype = data_matrix("X", table := asarray(X))
    samples, features = X.shape
    classes, is_positive = _two_classes(vector("y", align_by_ids(y, table, 0), samples))
    if not non_negative("C", C):
        raise BadValueError(f"{user_line()}: C must be above 0")
    penalty, tol = 1 / float(C), non_negative("tol", tol)
    max_iter, must_converge = iteration_limit(
        max_iter, MAX_ITER if tol else MAX_ITER_WITHOUT_TOL, tol
    )
    fit_intercept = boolean("fit_intercept", fit_intercept)
    if choice("solver", solver, *SOLVERS) == "auto" and not is_narrow(features):
        solver = "newton-cg"
    expected = expected_iterations(expected_iter, EXPECTED_ITER, max_iter)
    epsilon = float(np.finfo(dtype).eps)
    problem = Problem(is_positive, penalty, fit_intercept, epsilon, tol, max_iter, expected)

    by_passes = solver != "newton-cg" and is_narrow(features)
    if by_passes:
        share = hessian_share(samples, features) if solver == "auto" else 1.0
        trial_passes = quasi_newton_passes(samples, features, share) if solver == "auto" else 0
        found, n_iter, converged = fit_narrow(table.drop_labels(), problem, share, trial_passes)
    else:
        found, n_iter, converged = fit_by_products(X, problem, solver != "newton-cg")
    if must_converge:
        advice = cg.ADVICE if solver == "newton-cg" else MORE_ITERATIONS
        found = require_converged(found, converged, "logistic_regression", advice)
    elif by_passes:
        # Its loop counts passes, and so never reaches a limit that would warn.
        warning = f"logistic_regression did not converge in {max_iter:,} iterations"
        *found, n_iter, converged = warn_if_positive(
            [*found, n_iter, converged], ~converged, 1, warning
        )
    coef, intercept = with_labels(found[0][None, :], None, table.labels[1]), found[1].reshape(1)
    return LogisticResult(coef.astype(dtype), intercept.astype(dtype), classes, n_iter, converged)


def _two_classes(y: Matrix) -> tuple[Matrix, Matrix]:
    """The two labels in order, and whether each sample has the last."""
    low, high = y.min(), y.max()
    classes = require(
        concat([low.reshape(1), high.reshape(1)]),
        ((y == low) != (y == high)).all(),
        "y must hold exactly two classes; for more, fit each against the rest with y == label",
    )
    return classes, y == classes[1]
