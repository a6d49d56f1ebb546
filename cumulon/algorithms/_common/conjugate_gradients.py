"""Solves positive definite systems that are too large to form."""

from collections.abc import Callable
from typing import NamedTuple

from cumulon.language.functions import where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full, zeros


class _Search(NamedTuple):
    solution: Matrix
    residual: Matrix
    direction: Matrix
    error: Matrix
    steps: Matrix


def conjugate_gradients(
    times: Callable[[Matrix], Matrix],
    right: Matrix,
    scales: Matrix,
    limit: Callable[[Matrix], Matrix],
    max_iter: int,
    expected_iter: int,
    *,
    may_stop_early: bool = False,
) -> Iterated:
    """Solve `times(x) = right` for a vector, or for each column. The state is (x, its error).

    `scales` is near the inverse of the system's diagonal, and broadcasts against `right`; an
    unknown with the scale 0 stays 0. The error is the sum of the squared residuals times their
    scales, so that the units of an unknown do not matter. `limit` turns the first error into the
    one to reach. With `may_stop_early`, reaching `max_iter` gives no warning.
    """

    def error_of(residual: Matrix) -> Matrix:
        return (residual**2 * scales).sum(axis=0)

    first_error = error_of(right)
    target = limit(first_error)

    def step(old: _Search) -> _Search:
        image = times(old.direction)
        # A solved column stops moving, since further steps would only fit rounding error.
        length = where(old.error > target, old.error / (old.direction * image).sum(axis=0), 0)
        residual = old.residual - length * image
        error = error_of(residual)
        direction = residual * scales + where(error > target, error / old.error, 0) * old.direction
        solution = old.solution + length * old.direction
        return _Search(solution, residual, direction, error, old.steps + 1)

    def is_done(_: _Search, new: _Search) -> Matrix:
        is_solved = (new.error <= target).all()
        return is_solved | (new.steps >= max_iter) if may_stop_early else is_solved

    start = _Search(zeros(right.shape), right, right * scales, first_error, full((), 0))
    end = iterate(step, start, max_iter, is_done, expected_iter)
    return end._replace(state=(end.state.solution, end.state.error))
