"""Checks of an algorithm's input, which fail the run or warn on the user's line."""

import dataclasses
from collections.abc import Sequence

from cumulon.language.building import apply_operator
from cumulon.language.functions import where
from cumulon.language.loops import iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full
from cumulon.language.ufuncs import isfinite
from cumulon.plans.operators.estimators.moments import MIN_MAGNITUDE, UNDERFLOW
from cumulon.plans.operators.fitting import Guard
from cumulon.plans.operators.loops import Loop, Tally

MORE_ITERATIONS = "Raise tol, or set max_iter to take the answer that so many iterations reach"


def require(value: Matrix, condition: Matrix, message: str) -> Matrix:
    """`value`, but the run fails unless all of `condition` holds. One node takes both whole."""
    return apply_operator(Guard(message), value.shape, value, condition, dtype=value.dtype)


def require_finite(summary: Matrix, name: str) -> Matrix:
    """`summary` is small, and any NaN or infinity in the input `name` would reach it."""
    return require(summary, isfinite(summary), f"{name} holds NaN or infinity")


def require_no_underflow(value: Matrix, magnitudes: Matrix, name: str) -> Matrix:
    """`value`, but the run fails if a magnitude of the input `name` is tiny and not zero."""
    is_tiny = (magnitudes > 0) & (magnitudes < MIN_MAGNITUDE)
    return require(value, ~is_tiny, f"{name} {UNDERFLOW}")


def require_converged(
    values: Sequence[Matrix], converged: Matrix, what: str, advice: str = MORE_ITERATIONS
) -> list[Matrix]:
    """`values`, but a run that needs any of them fails unless `converged`."""
    message = f"{what} did not converge within the default number of iterations. {advice}"
    return require_all(values, converged, message)


def require_all(values: Sequence[Matrix], condition: Matrix, message: str) -> list[Matrix]:
    """`values`, of any size, but a run that needs any of them fails unless `condition`."""
    return _after(require(condition, condition, message), values)


def warn_if_positive(values: list[Matrix], count: Matrix, most: int, warning: str) -> list[Matrix]:
    """`values`, but a run that needs any of them warns if `count` is above 0.

    The count is at most `most`, and takes the place of "{count}" in the warning.
    """
    counted = iterate(lambda n: n + 1, full((), 0), most + 1, lambda n, _: n >= count, 1).state
    (loop,) = counted.node.inputs
    assert isinstance(loop.op, Loop)
    tally = dataclasses.replace(loop, op=Tally(**vars(loop.op), warning=warning))
    is_counted = Matrix(counted.node.with_inputs([tally]), ()) > 0
    return _after(is_counted, values)


def _after(check: Matrix, values: Sequence[Matrix]) -> list[Matrix]:
    """A check runs only if a result depends on it."""
    return [where(check, value, value) for value in values]
