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
from cumulon.algorithms._common.centring import EPSILON, centre_on_mean, uncentred
from cumulon.algorithms._common.gram import gram_matrix, gram_times, inverse_root
from cumulon.algorithms._common.guards import (
    MORE_ITERATIONS,
    require,
    require_converged,
    require_finite,
)
from cumulon.language.building import with_labels
from cumulon.language.functions import concat, diag, where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix, asarray
from cumulon.language.origins import user_line
from cumulon.language.sources import arange, full, zeros
from cumulon.language.ufuncs import exp, log, log1p, logaddexp, maximum, minimum
from cumulon.plans.operators.gram_factors import squared_rounding
from cumulon.tiles.errors import BadValueError

MAX_DIRECT_FEATURES = 500
MAX_ITER, EXPECTED_ITER = 1000, 10
MAX_ITER_WITHOUT_TOL = 100
INNER_TOL, INNER_EXPECTED_ITER = 0.03, 15
STEP_LENGTHS, LONGEST_STEP = 10, 4
"""The longest step and its halvings are all tried in one pass."""
SAFE_CHANGE = 0.1
"""A whole step that moves no margin by more is sure to help, even where rounding hides that."""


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


class _Fit(NamedTuple):
    weights: Matrix
    intercept: Matrix
    margins: Matrix
    """Each sample's score times its sign, updated so that no large offset in X enters it."""
    was_optimal: Matrix
    was_solved: Matrix
    """Whether the last Newton system was. If not, later ones would not be either."""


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
        "auto" forms the Hessian up to 500 features, and uses conjugate gradients beyond.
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
    classes, signs = _two_classes(vector("y", align_by_ids(y, table, 0), samples))
    if not non_negative("C", C):
        raise BadValueError(f"{user_line()}: C must be above 0")
    penalty, tol = 1 / float(C), non_negative("tol", tol)
    max_iter, must_converge = iteration_limit(
        max_iter, MAX_ITER if tol else MAX_ITER_WITHOUT_TOL, tol
    )
    fit_intercept = boolean("fit_intercept", fit_intercept)
    if choice("solver", solver, "auto", "newton-cholesky", "newton-cg") == "auto":
        solver = "newton-cholesky" if features <= MAX_DIRECT_FEATURES else "newton-cg"
    data = centre_on_mean(X, "X") if fit_intercept else uncentred(X)
    data = data.check_underflow(X, penalty)
    squares = require_finite((data.matrix**2).sum(axis=0), "X")
    stored_rounding = squared_rounding(squares, data.centre, samples, float(np.finfo(dtype).eps))
    # Gradients below this, relative to the loss, are rounding error.
    noise = features * max(EPSILON, float(np.finfo(dtype).eps) / samples**0.5) ** 2

    def step(old: _Fit) -> _Fit:
        losses = logaddexp(0, -old.margins)
        miss = exp(-old.margins - losses)
        residuals, curvatures = signs * miss, miss * exp(-losses)
        total, objective = curvatures.sum(), losses.sum() + penalty * (old.weights**2).sum() / 2
        # About this centre, the intercept drops out of the Newton system.
        centre = (curvatures @ data.shifted) / total
        A = data.shifted - centre if fit_intercept else X
        descent = residuals @ A - penalty * old.weights
        if solver == "newton-cholesky":
            gram = gram_matrix(A.T @ (curvatures[:, None] * A))
            rounding = squared_rounding(diag(gram), data.centre, total, float(np.finfo(dtype).eps))
            root = inverse_root(
                gram, lambda V: A.T @ (curvatures[:, None] * (A @ V)), penalty, rounding
            )
            move, is_exact, is_solved = gram_times(root.T, descent), full((), True), full((), True)
        else:
            system = cg.System(
                lambda v: A.T @ (curvatures * (A @ v)),
                penalty,
                where(squares > stored_rounding, 1 / (total / samples * squares + penalty), 0),
                total / samples * stored_rounding,
            )
            # Rough solutions do while the optimum is far.
            size = cg.residual_size(descent, system.scales) / objective
            share = maximum(size * minimum(INNER_TOL**2, size**0.5), noise)
            is_exact = share <= max(tol**5, noise)
            tolerances = share * objective, where(is_exact, tol**2, np.inf)
            move, _, is_solved = cg.conjugate_gradients(
                system, descent, objective, tolerances, (cg.MAX_ITER, INNER_EXPECTED_ITER)
            )
        shift = residuals.sum() / total if fit_intercept else zeros(())
        change = signs * (A @ move + shift)
        length = _step_length(old, losses, move, change, penalty)
        is_small = (abs(change) <= tol * (1 + abs(old.margins))).all()
        return _Fit(
            old.weights + length * move,
            old.intercept + length * (shift - centre @ move) if fit_intercept else old.intercept,
            old.margins + length * change,
            is_small & is_exact & (penalty * (move @ move) <= tol**2 * objective),
            is_solved,
        )

    positives = (signs > 0).sum()
    odds = log(positives / (samples - positives)) if fit_intercept else zeros(())
    fit, n_iter, converged = iterate(
        step,
        _Fit(zeros(features), odds, signs * odds, full((), False), full((), True)),
        max_iter,
        lambda _, new: new.was_optimal | ~new.was_solved,
        expected_iterations(expected_iter, EXPECTED_ITER, max_iter),
    )
    weights, converged = fit.weights, converged & fit.was_solved
    if must_converge:
        advice = cg.ADVICE if solver == "newton-cg" else MORE_ITERATIONS
        (weights,) = require_converged([weights], converged, "logistic_regression", advice)
    coef = with_labels(weights[None, :], None, table.labels[1])
    intercept = (fit.intercept - data.shift @ weights).reshape(1)
    return LogisticResult(coef.astype(dtype), intercept.astype(dtype), classes, n_iter, converged)


def _two_classes(y: Matrix) -> tuple[Matrix, Matrix]:
    """The two labels in order, and -1 or 1 for each sample."""
    low, high = y.min(), y.max()
    classes = require(
        concat([low.reshape(1), high.reshape(1)]),
        ((y == low) != (y == high)).all(),
        "y must hold exactly two classes; for more, fit each against the rest with y == label",
    )
    return classes, where(y == classes[1], 1.0, -1.0)


def _step_length(old: _Fit, losses: Matrix, move: Matrix, change: Matrix, penalty: float) -> Matrix:
    """The step length that lowers the objective most."""
    lengths = LONGEST_STEP * 0.5 ** arange(STEP_LENGTHS)
    after = logaddexp(0, -old.margins[:, None] - change[:, None] * lengths)
    growth = (after - losses[:, None]).sum(axis=0) + penalty * lengths * (
        old.weights @ move + lengths / 2 * (move @ move)
    )
    best, largest = where(growth == growth.min(), lengths, 0).max(), abs(change).max()
    # The curvature grows at most e-fold with each unit of margin, so the last length always helps.
    return where(largest <= SAFE_CHANGE, 1, where(growth.min() < 0, best, log1p(largest) / largest))
