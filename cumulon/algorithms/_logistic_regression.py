"""Logistic regression for two classes, by Newton's method with a line search."""

from typing import Any, NamedTuple

from cumulon.algorithms._arguments import amount, choice, count, data_matrix, flag, vector
from cumulon.algorithms._conjugate_gradients import conjugate_gradients
from cumulon.algorithms._guards import guarded
from cumulon.language.functions import concat, where
from cumulon.language.linalg import solve
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.origins import user_line
from cumulon.language.sources import arange, eye, full, zeros
from cumulon.language.ufuncs import exp, isfinite, logaddexp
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
    margins: Matrix
    """Each sample's score times its sign, updated so that no large offset in X enters it."""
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
    spread = X.var(axis=0) if fit_intercept else (X**2).mean(axis=0)

    def step(old: _Fit) -> _Fit:
        miss = exp(-logaddexp(0, old.margins))
        residuals, curvatures = signs * miss, miss * (1 - miss)
        total = curvatures.sum()
        # About this centre, the intercept drops out of the Newton system.
        centre = (curvatures @ X) / total
        A = X - centre if fit_intercept else X
        downhill = residuals @ A - penalty * old.weights
        if solver == "newton-cholesky":
            move = solve(A.T @ (curvatures[:, None] * A) + penalty * eye(features), downhill)
        else:
            move = conjugate_gradients(
                lambda v: A.T @ (curvatures * (A @ v)) + penalty * v,
                downhill,
                total * spread + penalty,
                INNER_TOL,
                INNER_MAX_ITER,
                INNER_EXPECTED_ITER,
            ).state
        pull = residuals.sum() if fit_intercept else zeros(())
        shift = pull / total
        change = signs * (A @ move + shift)
        decrement = downhill @ move + pull * shift
        length = _step_length(old, move, change, decrement, penalty)
        return _Fit(
            old.weights + length * move,
            old.intercept + length * (shift - centre @ move) if fit_intercept else old.intercept,
            old.margins + length * change,
            (abs(downhill).max() <= limit) & (abs(pull) <= limit) & (decrement / 2 <= limit),
        )

    zero = guarded(zeros(()), isfinite(X.sum()), "X holds NaN or infinity")
    start = _Fit(zeros(features), zero, zeros(samples), full((), False))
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
    return classes, where(y == classes[1], 1.0, -1.0)


def _step_length(
    old: _Fit, move: Matrix, change: Matrix, decrement: Matrix, penalty: float
) -> Matrix:
    """The longest that lowers the objective enough, by Armijo's rule."""
    lengths = 0.5 ** arange(STEP_LENGTHS)
    before = old.margins[:, None]
    losses = logaddexp(0, -before - change[:, None] * lengths) - logaddexp(0, -before)
    growth = losses.sum(axis=0) + penalty * lengths * (
        old.weights @ move + lengths / 2 * (move @ move)
    )
    allowed = LOSS_ROUNDING * len(before) - SUFFICIENT_DECREASE * decrement * lengths
    return where(growth <= allowed, lengths, 0.5**STEP_LENGTHS).max()
