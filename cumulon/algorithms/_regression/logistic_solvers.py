"""Newton's method for logistic regression with two classes, on narrow data and on any other."""

from typing import NamedTuple

import numpy as np

from cumulon.algorithms._common import conjugate_gradients as cg
from cumulon.algorithms._common.centring import EPSILON, Centred, centre_on_mean, uncentred
from cumulon.algorithms._common.gram import gram_matrix, gram_times, inverse_root
from cumulon.algorithms._common.guards import require_finite
from cumulon.algorithms._common.passes import call, repeat_passes, sample_rows
from cumulon.language.functions import concat, diag, where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import arange, full, zeros
from cumulon.language.ufuncs import exp, log, log1p, logaddexp, maximum, minimum
from cumulon.plans.operators.estimators.logistic_pass import (
    SAFE_CHANGE,
    LogisticPass,
    logistic_state,
    packings,
)
from cumulon.plans.operators.estimators.logistic_step import (
    MAX_PASSES_PER_STEP,
    LogisticStep,
    StartLogistic,
)
from cumulon.plans.operators.estimators.quasi_newton import QuasiNewtonStep, SkipIfSolved
from cumulon.plans.operators.gram_factors import squared_rounding
from cumulon.plans.operators.loops import MAX_ITERATIONS

INNER_TOL, INNER_EXPECTED_ITER = 0.3, 15
STEP_LENGTHS, LONGEST_STEP = 10, 4
"""The longest step and its halvings are all tried in one pass."""
CHEAP_HESSIAN_COLUMNS = 12
"""A Hessian of this many columns costs about half of what the rest of a pass does."""
MIN_HESSIAN_PASSES = 3
"""With a Hessian that costs fewer passes, Newton's method is the faster on any data."""
MIN_ROWS_PER_FEATURE, MAX_ROWS_PER_FEATURE = 100, 2500
"""With such samples, an iteration leaves about a tenth of the error, or a fiftieth."""


class Problem(NamedTuple):
    targets: Matrix
    """Whether each sample is of the last of two classes; or else of each class, in columns."""
    sample_weight: Matrix | None
    penalty: float
    fit_intercept: bool
    epsilon: float
    """Of the dtype that X was stored in."""
    tol: float
    max_iter: int
    expected_iter: int

    def weighted(self, by_sample: Matrix) -> Matrix:
        if (weights := self.sample_weight) is None:
            return by_sample
        return by_sample * (weights[:, None] if by_sample.ndim == 2 else weights)

    def where_counted(self, by_sample: Matrix) -> Matrix:
        """With zeros for the samples without weight, whose scores need not settle."""
        if (weights := self.sample_weight) is None:
            return by_sample
        return self._replace(sample_weight=weights > 0).weighted(by_sample)

    def total_weight(self) -> Matrix | int:
        return len(self.targets) if self.sample_weight is None else self.sample_weight.sum()


class Design(NamedTuple):
    """X, ready for products."""

    data: Centred
    squares: Matrix
    rounding: Matrix
    """Each column's squared error, from having been stored."""
    noise: float
    """Gradients below this, relative to the loss, are rounding error."""

    @classmethod
    def of(cls, X: Matrix, problem: Problem) -> "Design":
        samples, features = X.shape
        data = centre_on_mean(X, "X") if problem.fit_intercept else uncentred(X)
        data = data.check_underflow(X, problem.penalty)
        squares = require_finite((data.matrix**2).sum(axis=0), "X")
        rounding = squared_rounding(squares, data.centre, samples, problem.epsilon)
        noise = features * max(EPSILON, problem.epsilon / samples**0.5) ** 2
        return cls(data, squares, rounding, noise)


class _Fit(NamedTuple):
    weights: Matrix
    intercept: Matrix
    margins: Matrix
    """Each sample's score times its sign, updated so that no large offset in X enters it."""
    was_optimal: Matrix
    was_solved: Matrix
    """Whether the last Newton system was. If not, later ones would not be either."""


def hessian_share(rows: int, features: int) -> float:
    """The share of the rows that a sampled Hessian takes; 1 if a sample would save little."""
    cheap = CHEAP_HESSIAN_COLUMNS * rows / features**2
    share = min(max(cheap, MIN_ROWS_PER_FEATURE), MAX_ROWS_PER_FEATURE) * features / rows
    return share if share <= 0.5 else 1.0


def quasi_newton_passes(rows: int, features: int, share: float) -> int:
    """How many are worth trying first: about half of what Newton's method would cost, or none."""
    hessian_passes = share * features / (2 * CHEAP_HESSIAN_COLUMNS) + features**2 / (30 * rows)
    return 0 if hessian_passes < MIN_HESSIAN_PASSES else round(15 + 2 * hessian_passes)


def fit_narrow(X: Matrix, problem: Problem, share: float, trial_passes: int) -> Iterated:
    """With one pass for each iteration. The state is the weights and the intercept."""
    is_positive, weights, penalty, fit_intercept, epsilon, tol, max_iter, expected_iter = problem
    (rows, features), labels = X.shape, is_positive[:, None]
    means = problem.weighted(is_positive).sum() / problem.total_weight()
    if weights is not None:
        labels = concat([labels, weights[:, None]], axis=1)
        means = concat([means.reshape(1), weights.mean().reshape(1)])

    def start(share: float) -> Matrix:
        return call(StartLogistic(fit_intercept, share), sample_rows(X), means)

    def repeat(step: LogisticStep, first: Matrix, most: int, expected: int) -> Matrix:
        row_pass, (packing, _) = (
            LogisticPass(tol, step.hessian_share),
            packings(features, step.hessian_share),
        )
        return repeat_passes(
            lambda state: call(row_pass, X, labels, state), step, first, packing, (most, expected)
        )

    first = start(share)
    if tol and (tries := min(trial_passes, max_iter)):
        trial = QuasiNewtonStep(penalty, fit_intercept, tol, tries, rows, 0, epsilon)
        tried = repeat(trial, start(0), tries + 1, min(expected_iter, tries) + 1)
        first = call(SkipIfSolved(), first, tried)
    step = LogisticStep(penalty, fit_intercept, tol, max_iter, rows, share, epsilon)
    most = max(min(MAX_PASSES_PER_STEP * max_iter + 1, MAX_ITERATIONS), max_iter + 1)
    field = logistic_state(features).fields(repeat(step, first, most, expected_iter + 1))
    found = field("point")[:features], field("intercept")
    return Iterated(found, field("n_iter").astype(np.int64), field("converged") > 0)


def fit_by_products(X: Matrix, problem: Problem, is_direct: bool) -> Iterated:
    """For any number of features, with the whole Hessian or by conjugate gradients."""
    is_positive, _, penalty, fit_intercept, epsilon, tol, max_iter, expected_iter = problem
    (samples, features), signs = X.shape, where(is_positive, 1.0, -1.0)
    data, squares, stored_rounding, noise = Design.of(X, problem)
    # No row is further than this from any mean of the rows.
    squared_reach = (4 if fit_intercept else 1) * (data.shifted**2).sum(axis=1).max()

    def step(old: _Fit) -> _Fit:
        losses = logaddexp(0, -old.margins)
        miss = problem.weighted(exp(-old.margins - losses))
        residuals, curvatures = signs * miss, miss * exp(-losses)
        total = curvatures.sum()
        objective = problem.weighted(losses).sum() + penalty * (old.weights**2).sum() / 2
        # About this centre, the intercept drops out of the Newton system.
        centre = (curvatures @ data.shifted) / total
        A = data.shifted - centre if fit_intercept else X

        def times(v: Matrix) -> Matrix:
            """A @ v, without a new copy of X in each iteration."""
            return data.shifted @ v - centre @ v if fit_intercept else X @ v

        descent = residuals @ data.shifted - penalty * old.weights
        if fit_intercept:
            descent -= residuals.sum() * centre
        if is_direct:
            gram = gram_matrix(A.T @ (curvatures[:, None] * A))
            rounding = squared_rounding(diag(gram), data.centre, total, epsilon)
            root = inverse_root(
                gram, lambda V: A.T @ (curvatures[:, None] * (A @ V)), penalty, rounding
            )
            move, is_exact, is_solved = gram_times(root.T, descent), full((), True), full((), True)
        else:
            system = cg.System(
                # What the centre would take off is 0.
                lambda v: data.shifted.T @ (curvatures * times(v)),
                penalty,
                where(squares > stored_rounding, 1 / (total / samples * squares + penalty), 0),
                total / samples * stored_rounding,
            )
            # A move's error is at most its residual over the penalty. This keeps it within tol of
            # the weights' length, and its effect on any log-odds within tol.
            error = tol**2 * minimum(1 / squared_reach, old.weights @ old.weights)
            enough = error * penalty / (total / samples * squares.max() / penalty + 1)
            move, is_exact, is_solved = rough_newton_move(
                system, descent, objective, tol, noise, enough=enough
            )
        shift = residuals.sum() / total if fit_intercept else zeros(())
        change = problem.where_counted(signs * (times(move) + shift))
        length = _step_length(old, losses, move, change, problem)
        is_small = (abs(change) <= tol * (1 + abs(old.margins))).all()
        return _Fit(
            old.weights + length * move,
            old.intercept + length * (shift - centre @ move) if fit_intercept else old.intercept,
            old.margins + length * change,
            is_small & is_exact & (penalty * (move @ move) <= tol**2 * objective),
            is_solved,
        )

    positives = problem.weighted(is_positive).sum()
    odds = log(positives / (problem.total_weight() - positives)) if fit_intercept else zeros(())
    fit, n_iter, converged = iterate(
        step,
        _Fit(zeros(features), odds, signs * odds, full((), False), full((), True)),
        max_iter,
        lambda _, new: new.was_optimal | ~new.was_solved,
        expected_iter,
    )
    found = fit.weights, fit.intercept - data.shift @ fit.weights
    return Iterated(found, n_iter, converged & fit.was_solved)


def rough_newton_move(
    system: cg.System,
    descent: Matrix,
    objective: Matrix,
    tol: float,
    noise: float,
    bounds_error: bool = True,
    enough: Matrix | float = 0,
) -> tuple[Matrix, Matrix, Matrix]:
    """By conjugate gradients, which need not be exact while the optimum is far. Also whether they
    were to be exact, and whether they converged. A `residual_size` of `enough` counts as exact."""
    size = cg.residual_size(descent, system) / objective
    exact = maximum(enough / objective, max(tol**5, noise))
    share = maximum(minimum(size * INNER_TOL**2, maximum(size**1.5, exact)), noise)
    is_exact = share <= exact
    tolerances = share * objective, where(is_exact, tol**2, np.inf) if bounds_error else np.inf
    move, _, is_solved = cg.conjugate_gradients(
        system, descent, objective, tolerances, (cg.MAX_ITER, INNER_EXPECTED_ITER)
    )
    return move, is_exact, is_solved


def _step_length(
    old: _Fit, losses: Matrix, move: Matrix, change: Matrix, problem: Problem
) -> Matrix:
    """The step length that lowers the objective most."""
    lengths = LONGEST_STEP * 0.5 ** arange(STEP_LENGTHS)
    after = logaddexp(0, -old.margins[:, None] - change[:, None] * lengths)
    growth = problem.weighted(after - losses[:, None]).sum(axis=0) + problem.penalty * lengths * (
        old.weights @ move + lengths / 2 * (move @ move)
    )
    best, largest = where(growth == growth.min(), lengths, 0).max(), abs(change).max()
    # The curvature grows at most e-fold with each unit of margin, so the last length always helps.
    return where(largest <= SAFE_CHANGE, 1, where(growth.min() < 0, best, log1p(largest) / largest))
