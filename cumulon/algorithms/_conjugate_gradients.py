"""Solves positive definite systems that are too large to form."""

from collections.abc import Callable
from typing import NamedTuple

from cumulon.language.functions import where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import zeros


class _Search(NamedTuple):
    solution: Matrix
    residual: Matrix
    direction: Matrix
    error: Matrix


def conjugate_gradients(
    times: Callable[[Matrix], Matrix],
    right: Matrix,
    diagonal: Matrix,
    tol: float,
    max_iter: int,
    expected_iter: int | None,
) -> Iterated:
    """Solve `times(x) = right` for a vector, or for each column.

    `diagonal` is near the system's own and broadcasts against `right`. Steps and residuals are
    scaled by it, so that the units of an unknown matter to neither.
    """
    diagonal = _nonzero(diagonal)

    def error_of(residual: Matrix) -> Matrix:
        return (residual**2 / diagonal).sum(axis=0)

    def step(old: _Search) -> _Search:
        image = times(old.direction)
        length = old.error / _nonzero((old.direction * image).sum(axis=0))
        residual = old.residual - length * image
        error = error_of(residual)
        direction = residual / diagonal + error / _nonzero(old.error) * old.direction
        return _Search(old.solution + length * old.direction, residual, direction, error)

    start = _Search(zeros(right.shape), right, right / diagonal, error_of(right))
    end = iterate(
        step,
        start,
        max_iter,
        lambda _, new: (new.error <= tol**2 * start.error).all(),
        expected_iter,
    )
    return end._replace(state=end.state.solution)


def _nonzero(divisor: Matrix) -> Matrix:
    """A column that is already solved would otherwise divide 0 by 0."""
    return where(divisor == 0, 1, divisor)
