"""Repeats the updates of a non-negative factorisation until they have converged."""

from collections.abc import Callable
from typing import NamedTuple

from cumulon.language.functions import where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full
from cumulon.language.ufuncs import maximum, minimum

CHECK_EVERY = 10
"""Iterations between two checks of the error, as in scikit-learn."""
MIN_KEPT_SHARE = 0.9
"""Momentum leaves this share of an entry, as multiplicative updates are slow to raise it again."""
MIN_ERROR_SHARE = 0.01
"""An exact fit is never reached, so a smaller share of X's norm counts as this one in the end."""


Factors = tuple[Matrix, ...]


class _Progress(NamedTuple):
    """The end of a round's state, after the factors and the earlier factors."""

    error: Matrix
    streak: Matrix
    """How many rounds in a row have lowered the error."""
    done: Matrix
    is_converged: Matrix


def run_updates(
    update: Callable[[Factors], Factors],
    error: Callable[..., Matrix],
    start: Factors,
    tol: float,
    norm: Matrix,
    limits: tuple[int, int],
) -> Iterated:
    """Until a round lowers the error by less than `tol` of itself, or of a floor.

    The floor grows from nothing over the first half of the limit: beside a large offset or one
    column in large units, all else in X is a tiny share of its `norm`, and must still be fitted.

    Plain updates can creep along one direction for thousands of iterations. So each round starts
    further along the last one's direction (Nesterov's momentum), and is undone if the error rose.
    """
    max_iter, expected_iter = limits
    rounds, rest = divmod(max_iter, CHECK_EVERY)
    if not (tol and rounds):
        return Iterated(iterate(update, start, max_iter).state, full((), max_iter), full((), False))

    count = len(start)

    def one_round(state: Factors) -> Factors:
        before, earlier = state[:count], state[count : 2 * count]
        old = _Progress(*state[2 * count :])
        momentum = maximum(old.streak - 1, 0) / (old.streak + 2)
        extrapolated = tuple(
            maximum(now + momentum * (now - then), MIN_KEPT_SHARE * now)
            for now, then in zip(before, earlier, strict=True)
        )
        after = iterate(update, extrapolated, CHECK_EVERY).state
        reached = error(*after)
        helped = (reached <= old.error) | (momentum == 0)
        min_error = MIN_ERROR_SHARE * norm * minimum(2 * (old.done + 1) / rounds, 1) ** 3
        progress = _Progress(
            where(helped, reached, old.error),
            where(helped, old.streak + 1, 0),
            old.done + 1,
            helped & (old.error - reached <= tol * maximum(reached, min_error)),
        )
        return *_either(helped, after, before), *before, *progress

    first = *start, *start, *_Progress(error(*start), full((), 0), full((), 0), full((), False))
    expected_rounds = min(-(-expected_iter // CHECK_EVERY), rounds)
    end, done, converged = iterate(
        one_round, first, rounds, lambda _, new: new[-1], expected_rounds
    )
    found = end[:count]
    if rest:
        found = _either(converged, found, iterate(update, found, rest).state)
    return Iterated(found, where(converged, done * CHECK_EVERY, max_iter), converged)


def _either(condition: Matrix, first: Factors, second: Factors) -> Factors:
    return tuple(where(condition, *pair) for pair in zip(first, second, strict=True))
