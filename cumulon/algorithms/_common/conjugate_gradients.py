"""Solves positive definite systems that are too large to form.

A small residual does not make a small error: the difference of two huge, almost equal columns
leaves next to no residual, however much of the targets it explains. But the squared error of the
fit is at most the squared residual over the penalty. So the search goes on until that bound is
small too, or the residual is only rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

from cumulon.algorithms._common.centring import EPSILON
from cumulon.language.functions import where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full, zeros
from cumulon.plans.operators.gram_factors import ROUNDING

MAX_ITER = 10_000
ADVICE = (
    "If columns are almost equal, replace all but one by their differences from it, or choose the "
    "direct solver. Otherwise raise the penalty or tol, or set max_iter to take a rougher answer"
)
NOISE = 2 * EPSILON
"""The rounding of a unit column's product with unit targets."""
MIN_DATA_SHARE = 1e-5
"""Long columns are dependent if a mixture's squared length is below this share of its penalty."""


class System(NamedTuple):
    """X.T @ X + penalty. Its matrices broadcast against the right-hand side."""

    gram_times: Callable[[Matrix], Matrix]
    penalty: Matrix | float
    scales: Matrix
    """Near the inverse of the diagonal. An unknown with the scale 0 stays 0."""
    rounding: Matrix
    """Each column's squared rounding error."""


class _Search(NamedTuple):
    solution: Matrix
    residual: Matrix
    direction: Matrix
    size: Matrix
    best: Matrix
    """Of the solutions whose residual met its limit, the one with the smallest."""
    best_size: Matrix
    gain: Matrix
    """How far the objective has fallen since `best`."""
    is_done: Matrix


def residual_size(residual: Matrix, scales: Matrix) -> Matrix:
    """The squared length of a residual, whatever the units of each unknown."""
    return (residual**2 * scales).sum(axis=0)


def conjugate_gradients(
    system: System,
    right: Matrix,
    objective: Matrix,
    tolerances: tuple[Matrix, Matrix | float],
    limits: tuple[int, int],
) -> Iterated:
    """Solve for a vector, or for each column. `objective` is the squared length of the targets.

    `tolerances` limit the `residual_size`, and the squared error of the fit as a share of
    `objective`. `limits` are the most iterations and the expected ones.
    """
    gram_times, penalty, scales, rounding = system
    max_size, max_error = tolerances[0], tolerances[1] * objective
    is_negligible = penalty * scales < EPSILON
    flat = (
        rounding
        + where(scales > 0, ROUNDING**2 / scales, 0)
        + where(is_negligible, (1 + MIN_DATA_SHARE) * penalty, 0)
    )

    def is_solved(residual: Matrix, size: Matrix) -> Matrix:
        is_real = residual**2 * scales > NOISE**2 * objective
        error = where(is_real, residual**2 / penalty, 0).sum(axis=0)
        return (size <= max_size) & (error <= max_error)

    def step(old: _Search) -> _Search:
        image = gram_times(old.direction) + penalty * old.direction
        length = where(old.is_done, 0, old.size / (old.direction * image).sum(axis=0))
        solution, residual = old.solution + length * old.direction, old.residual - length * image
        size, gain = residual_size(residual, scales), old.gain + length * old.size
        # Dependent columns leave a residual of rounding, which only a huge move could remove.
        is_real = gain > (flat * (solution - old.best) ** 2).sum(axis=0)
        is_astray = ~is_real & (old.best_size <= max_size)
        is_best = ~is_astray & (is_solved(residual, size) | (size < old.best_size))
        is_best = is_best | (old.best_size > max_size)
        is_done = old.is_done | is_astray | is_solved(residual, size)
        return _Search(
            solution,
            residual,
            where(is_done, 0, residual * scales + size / old.size * old.direction),
            size,
            where(is_best & ~old.is_done, solution, old.best),
            where(is_best, size, old.best_size),
            where(is_best, 0, gain),
            is_done,
        )

    size, origin = residual_size(right, scales), zeros(right.shape)
    no_gain = full(size.shape, 0.0)
    start = _Search(
        origin, right, right * scales, size, origin, size, no_gain, is_solved(right, size)
    )
    end = iterate(step, start, limits[0], lambda _, new: new.is_done.all(), limits[1])
    return end._replace(state=end.state.best)
