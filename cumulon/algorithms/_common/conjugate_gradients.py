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
HANDOVER = 10
"""The checked iterations, of which one always runs, start this far above the residual's limit."""


class System(NamedTuple):
    """X.T @ X + penalty. Its matrices broadcast against the right-hand side."""

    gram_times: Callable[[Matrix], Matrix]
    penalty: Matrix | float
    scales: Matrix
    """Near the inverse of the diagonal. An unknown with the scale 0 stays 0."""
    rounding: Matrix
    """Each column's squared rounding error."""
    total: Callable[[Matrix], Matrix] = lambda terms: terms.sum(axis=0)
    """Adds up over the unknowns of each problem: by default, a column."""


class Search(NamedTuple):
    solution: Matrix
    residual: Matrix
    direction: Matrix
    size: Matrix


class _Check(NamedTuple):
    best: Matrix
    """The latest solution or, once a residual has met its limit, the one with the smallest."""
    best_size: Matrix
    gain: Matrix
    """How far the objective has fallen since `best`."""
    is_done: Matrix


def residual_size(residual: Matrix, system: System) -> Matrix:
    """The squared length of a residual, whatever the units of each unknown."""
    return system.total(residual**2 * system.scales)


def conjugate_gradients(
    system: System,
    right: Matrix,
    objective: Matrix,
    tolerances: tuple[Matrix, Matrix | float],
    limits: tuple[int, int],
) -> Iterated:
    """Solve for a vector, or for several at once. `objective` is the squared length of the targets.

    `tolerances` limit the `residual_size`, and the squared error of the fit as a share of
    `objective`. `limits` are the most iterations and the expected ones. The checked iterations at
    the end have a limit of their own.
    """
    (max_size, _), (max_iter, expected_iter) = tolerances, limits
    search, n_iter, is_near = start_search(system, right), full((), 0), full((), True)
    # Plain iterations take fewer jobs.
    if expected_iter > 1:
        near = HANDOVER * max_size
        search, n_iter, is_near = descend(system, right, near, (max_iter, expected_iter - 1))
    solution, more, converged = _finish(system, search, objective, tolerances, ~is_near, max_iter)
    return Iterated(solution, n_iter + where(is_near, more, 0), is_near & converged)


def start_search(system: System, right: Matrix) -> Search:
    return Search(zeros(right.shape), right, right * system.scales, residual_size(right, system))


def descend(system: System, right: Matrix, max_size: Matrix, limits: tuple[int, int]) -> Iterated:
    """Plain iterations, until each residual is within `max_size`. The state is a `Search`."""
    return iterate(
        # A solved problem stops moving, since further steps might only fit rounding error.
        lambda old: advance(system, old, old.size <= max_size)[0],
        start_search(system, right),
        limits[0],
        lambda _, new: (new.size <= max_size).all(),
        limits[1],
    )


def advance(system: System, old: Search, is_done: Matrix) -> tuple[Search, Matrix]:
    """The next state, and how far the objective falls."""
    image = system.gram_times(old.direction) + system.penalty * old.direction
    length = where(is_done, 0, old.size / system.total(old.direction * image))
    residual = old.residual - length * image
    size = residual_size(residual, system)
    direction = where(
        length == 0, old.direction, residual * system.scales + size / old.size * old.direction
    )
    solution = old.solution + length * old.direction
    return Search(solution, residual, direction, size), length * old.size


def _finish(
    system: System,
    search: Search,
    objective: Matrix,
    tolerances: tuple[Matrix, Matrix | float],
    has_failed: Matrix,
    max_iter: int,
) -> Iterated:
    """Iterations that check the bound on the error, and turn back from fitting rounding."""
    (_, penalty, scales, rounding, total), (max_size, max_error) = system, tolerances
    flat = (
        rounding
        + where(scales > 0, ROUNDING**2 / scales, 0)
        + where(penalty * scales < EPSILON, (1 + MIN_DATA_SHARE) * penalty, 0)
    )

    def is_solved(now: Search) -> Matrix:
        is_real = now.residual**2 * scales > NOISE**2 * objective
        error = total(where(is_real, now.residual**2 / penalty, 0))
        return (now.size <= max_size) & (error <= max_error * objective)

    def step(state: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        old = _Check(*state[4:])
        new, gain = advance(system, Search(*state[:4]), old.is_done)
        gain, is_early, solved = gain + old.gain, old.best_size > max_size, is_solved(new)
        # Dependent columns leave a residual of rounding, which only a huge move could remove.
        is_real = gain > total(flat * (new.solution - old.best) ** 2)
        goes_on = ~old.is_done & (is_early | is_real)
        is_best = goes_on & (is_early | solved | (new.size < old.best_size))
        return *new, *_Check(
            where(is_best, new.solution, old.best),
            where(is_best, new.size, old.best_size),
            where(is_best, 0, gain),
            solved | ~goes_on,
        )

    no_gain = zeros(search.size.shape)
    first = _Check(search.solution, search.size, no_gain, has_failed | is_solved(search))
    end = iterate(step, (*search, *first), max_iter, lambda _, new: new[-1].all(), 1)
    return end._replace(state=_Check(*end.state[4:]).best)
