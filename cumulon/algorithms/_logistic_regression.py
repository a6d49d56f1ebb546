"""Logistic regression for two classes, by Newton's method with a line search."""

from typing import Any, NamedTuple

import numpy as np

from cumulon.algorithms._arguments import amount, choice, count, data_matrix, flag, vector
from cumulon.algorithms._conjugate_gradients import conjugate_gradients
from cumulon.algorithms._guards import finite, guarded
from cumulon.language.functions import concat, where
from cumulon.language.linalg import solve
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.sources import arange, eye, full, zeros
from cumulon.language.ufuncs import exp, logaddexp
from cumulon.tiles.errors import BadValueError

MAX_DIRECT_FEATURES = 500
INNER_TOL, INNER_MAX_ITER, INNER_EXPECTED_ITER = 0.03, 200, 15
STEP_LENGTHS = 12
"""A whole step and its halvings, which are all tried in one pass."""
SUFFICIENT_DECREASE = 1e-4
LOSS_ROUNDING = 1e-15
"""For each sample. Near the optimum, rounding hides what a step gains."""


class LogisticResult(NamedTuple):
    coef: Matrix
    intercept: Matrix
    classes: Matrix
    n_iter: Matrix
    converged: Matrix


class _Fit(NamedTuple):
    weights: Matrix
    intercept: Matrix
    scores: Matrix
    """X @ weights + intercept, kept up to date so that no large offset in X enters it."""
    was_optimal: Matrix


def logistic_regression(
    X: Any,
    y: Any,
    *,
    C: float = 1.0,
    fit_intercept: bool = True,
    tol: float = 1e-4,
    max_iter: int = 100,
    solver: str = "auto",
    expected_iter: int | None = None,
) -> LogisticResult:
    """Minimise C * log loss + |coef|^2 / 2, as scikit-learn's `LogisticRegression` does.

    `y` holds any two values, of which the larger is the positive class.
    """
    X, dtype = data_matrix("X", X)
    samples, features = X.shape
    classes, signs = _two_classes(vector("y", y, samples))
    if not amount("C", C):
        raise BadValueError(f"{user_line()}: C must be above 0")
    penalty, limit = 1 / float(C), amount("tol", tol) * samples
    fit_intercept = flag("fit_intercept", fit_intercept)
    if choice("solver", solver, "auto", "newton-cholesky", "newton-cg") == "auto":
        solver = "newton-cholesky" if features <= MAX_DIRECT_FEATURES else "newton-cg"
    spread = finite(X.var(axis=0) if fit_intercept else (X**2).mean(axis=0), "X")

    def step(old: _Fit) -> _Fit:
        miss = exp(-logaddexp(0, signs * old.scores))
        slopes, curvatures = -signs * miss, miss * (1 - miss)
        total = curvatures.sum()
        # About this centre, the intercept drops out of the Newton system.
        centre = (curvatures @ X) / total
        A = X - centre if fit_intercept else X
        pull = slopes.sum() if fit_intercept else zeros(())
        gradient = slopes @ A + penalty * old.weights
        if solver == "newton-cholesky":
            hessian = A.T @ (curvatures[:, None] * A) + penalty * eye(features)
            move = solve(hessian, -gradient)
        else:
            move = conjugate_gradients(
                lambda v: A.T @ (curvatures * (A @ v)) + penalty * v,
                -gradient,
                total * spread + penalty,
                INNER_TOL,
                INNER_MAX_ITER,
                INNER_EXPECTED_ITER,
            ).state
        shift = -pull / total
        change = A @ move + shift
        descent = gradient @ move + pull * shift

        lengths = 0.5 ** arange(STEP_LENGTHS)
        growth = _loss_growth(signs * old.scores, signs * change, lengths)
        growth += penalty * lengths * (old.weights @ move + lengths / 2 * (move @ move))
        is_enough = growth <= SUFFICIENT_DECREASE * lengths * descent + LOSS_ROUNDING * samples
        length = where(is_enough, lengths, 0.5**STEP_LENGTHS).max()
        return _Fit(
            old.weights + length * move,
            old.intercept + length * (shift - centre @ move) if fit_intercept else old.intercept,
            old.scores + length * change,
            (abs(gradient).max() <= limit) & (abs(pull) <= limit) & (-descent / 2 <= limit),
        )

    start = _Fit(zeros(features), zeros(()), zeros(samples), full((), False))
    fit, n_iter, converged = iterate(
        step, start, count("max_iter", max_iter), lambda _, new: new.was_optimal, expected_iter
    )
    coef, intercept = fit.weights[None, :], fit.intercept.reshape(1)
    return LogisticResult(coef.astype(dtype), intercept.astype(dtype), classes, n_iter, converged)


def _two_classes(y: Matrix) -> tuple[Matrix, Matrix]:
    """The two labels in order, and -1 or 1 for each sample."""
    low, high = y.min(), y.max()
    classes = guarded(
        concat([low.reshape(1), high.reshape(1)]),
        ((y == low) != (y == high)).all(),
        "y must hold exactly two classes; for more, fit each against the rest with y == label",
    )
    return classes, where(y == classes[1], np.float64(1), -1)


def _loss_growth(margins: Matrix, change: Matrix, lengths: Matrix) -> Matrix:
    before = margins[:, None]
    after = before + change[:, None] * lengths
    return (logaddexp(0, -after) - logaddexp(0, -before)).sum(axis=0)
