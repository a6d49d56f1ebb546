"""The solvers of ridge regression: direct and iterative, for tall and for wide data."""

from collections.abc import Callable
from typing import NamedTuple

from cumulon.algorithms._common.centring import EPSILON, Centred
from cumulon.algorithms._common.conjugate_gradients import (
    ADVICE,
    System,
    conjugate_gradients,
    residual_size,
)
from cumulon.algorithms._common.gram import gram_matrix, gram_times, inverse_root
from cumulon.algorithms._common.guards import require_converged, require_finite
from cumulon.language.building import apply_operator
from cumulon.language.functions import diag, where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full, zeros
from cumulon.language.ufuncs import maximum, minimum, sqrt
from cumulon.plans.operators.fitting import Sort
from cumulon.plans.operators.gram_factors import REFINEMENTS, SAFE_AMPLIFICATION, squared_rounding

HEAVY_RATIO = 1e4
"""A column is heavy if its squared length is this many times that of the others together."""
HEAVY_TOL, HEAVY_MAX_ITER = 1e-10, 1000

Solve = Callable[[Matrix, bool], Iterated]
"""The coefficients for some targets. The flag says that these are zero for most data."""


class Stopping(NamedTuple):
    """When conjugate gradients stop."""

    tol: float
    max_iter: int
    expected_iter: int
    must_converge: bool


class Columns(NamedTuple):
    """Centred columns, each times its factor."""

    data: Centred
    factors: Matrix
    """0 for a column that is only rounding."""
    squares: Matrix
    rounding: Matrix

    @classmethod
    def of(cls, data: Centred, epsilon: float) -> "Columns":
        squares = require_finite((data.matrix**2).sum(axis=0), "X")
        rounding = squared_rounding(squares, data.centre, len(data.matrix), epsilon)
        varies = (squares > rounding).astype(float)
        return cls(data, varies, varies * squares, varies * rounding)

    def shrunk(self, shares: Matrix) -> "Columns":
        """With these shares of their squared lengths."""
        data, factors, squares, rounding = self
        return Columns(data, factors * sqrt(shares), squares * shares, rounding * shares)

    def times(self, V: Matrix) -> Matrix:
        # The compiler reorders no product across an element-wise step.
        return self.data.matrix @ +(self.factors[:, None] * V)

    def transposed_times(self, R: Matrix) -> Matrix:
        return self.factors[:, None] * (self.data.matrix.T @ +R)


def solve_primal(data: Centred, targets: Matrix, alpha: float, epsilon: float) -> Iterated:
    """Solves the normal equations."""
    X = data.matrix
    gram = gram_matrix(X.T @ X)
    rounding = squared_rounding(diag(gram), data.centre, len(X), epsilon)
    root = inverse_root(gram, lambda V: gram_times(X, V), alpha, rounding)

    def step(weights: Matrix) -> tuple[Matrix]:
        descent = X.T @ (targets - X @ weights) - alpha * weights
        return (weights + gram_times(root.T, require_finite(descent, "y")),)

    return _refined(step, [zeros((X.shape[1], targets.shape[1]))], gram, root)


def solve_tall(X: Columns, targets: Matrix, alpha: float, stopping: Stopping) -> Iterated:
    """By conjugate gradients, with the columns at one length."""
    return _cg_solver(X, X.squares, alpha, stopping)(targets, False)


def solve_wide(X: Columns, targets: Matrix, alpha: float, stopping: Stopping | None) -> Iterated:
    """By conjugate gradients, or directly if `stopping` is None.

    Many coefficients fit wide data, and their units decide between them, so the columns cannot all
    be brought to one length. Only those that would drown the rest are shrunk. That raises their
    penalty, unless it is measured from the right coefficients, which a second system gives.
    """
    ascending = apply_operator(Sort(), X.squares.shape, X.squares)
    # Centred rows span one dimension less than their number, and light columns must span one.
    light = ascending[: len(ascending) - len(targets) + 2].sum() + alpha
    max_square = HEAVY_RATIO * maximum(light, where(ascending > 0, ascending, ascending[-1]).min())
    kept = where(X.squares > max_square, max_square / X.squares, 1)
    X, lost = X.shrunk(kept), sqrt(1 - kept)[:, None]
    if stopping is None:
        solve = _dual_solver(X, alpha)
    else:
        solve = _cg_solver(X, minimum(ascending[-1], max_square), alpha, stopping)

    def explained(heavy: Matrix) -> Iterated:
        return solve(X.times(lost * heavy), True)

    first, n_iter, converged = solve(targets, False)
    scales, right = (lost > 0).astype(float), lost * first
    rounding = where(lost > 0, X.rounding[:, None] * len(targets) / light, 0)
    heavy, _, settled = conjugate_gradients(
        System(lambda V: lost * explained(V).state, kept[:, None], scales, rounding),
        right,
        (first**2).sum(axis=0),
        (HEAVY_TOL**2 * (first**2).sum(axis=0), HEAVY_TOL),
        (HEAVY_MAX_ITER, 1),
    )
    if stopping is None or stopping.must_converge:
        (heavy,) = require_converged([heavy], settled, "ridge", ADVICE)
    last = explained(heavy)
    weights = X.factors[:, None] * (first + (lost * heavy - last.state))
    return Iterated(weights, n_iter, converged & settled & last.converged)


def _dual_solver(X: Columns, alpha: float) -> Solve:
    """Solves the normal equations of the dual, which has an unknown for each row."""
    scaled = X.data.times(X.factors)
    gram = gram_matrix(scaled @ scaled.T)
    root = inverse_root(gram, lambda V: X.times(X.transposed_times(V)), alpha, zeros(len(gram)))

    def solve(targets: Matrix, _: bool) -> Iterated:
        def step(weights: Matrix, dual: Matrix, left: Matrix) -> tuple[Matrix, ...]:
            move = gram_times(root.T, left)
            weights, dual = weights + X.transposed_times(move), dual + move
            return weights, dual, targets - X.times(weights) - alpha * dual

        origin = zeros((len(X.factors), targets.shape[1]))
        start = [origin, zeros(targets.shape), require_finite(targets, "y")]
        return _refined(step, start, gram, root)

    return solve


def _refined(
    step: Callable[..., tuple[Matrix, ...]], start: list[Matrix], gram: Matrix, root: Matrix
) -> Iterated:
    """The first part of the state, after one step or as many as rounding calls for."""
    rounds = where((diag(gram) @ root**2).sum() > SAFE_AMPLIFICATION, REFINEMENTS, 1)
    end = iterate(
        lambda old: (*step(*old[:-1]), old[-1] + 1),
        (*start, full((), 0)),
        REFINEMENTS,
        lambda _, new: new[-1] >= rounds,
        1,
    )
    return Iterated(end.state[0], full((), 0), full((), True))


def _cg_solver(X: Columns, squares: Matrix, alpha: float, stopping: Stopping) -> Solve:
    """Each column counts as having the squared length in `squares`."""
    tol, max_iter, expected_iter, must_converge = stopping
    scales = where(X.factors > 0, 1 / (squares + alpha), 0)[:, None]
    system = System(lambda V: X.transposed_times(X.times(V)), alpha, scales, X.rounding[:, None])

    def solve(targets: Matrix, is_mostly_zero: bool) -> Iterated:
        right = X.transposed_times(targets)
        objective = require_finite((targets**2).sum(axis=0), "y")
        # Below this, the residual is the rounding of X.T @ targets.
        floor = EPSILON**2 * len(scales) * objective
        tolerances = maximum(tol**2 * residual_size(right, system), floor), tol
        limits = max_iter, 1 if is_mostly_zero else expected_iter
        solved = conjugate_gradients(system, right, objective, tolerances, limits)
        if must_converge:
            (weights,) = require_converged([solved.state], solved.converged, "ridge", ADVICE)
            return solved._replace(state=weights)
        return solved

    return solve
