"""Repeats the updates of a non-negative factorisation until they have converged."""

from collections.abc import Callable
from typing import NamedTuple

from cumulon.algorithms._nmf_starts import Factors
from cumulon.language.functions import where
from cumulon.language.loops import Iterated, iterate
from cumulon.language.matrix import Matrix
from cumulon.language.sources import full
from cumulon.language.ufuncs import maximum

CHECK_EVERY = 10
"""Iterations between two looks at the error, as in scikit-learn."""
LEAST_KEPT = 0.9
"""Of an entry, by momentum. Multiplicative updates are slow to revive one that fell too far."""


class _Round(NamedTuple):
    W: Matrix
    H: Matrix
    earlier_W: Matrix
    earlier_H: Matrix
    error: Matrix
    streak: Matrix
    """How many rounds in a row have lowered the error."""
    is_converged: Matrix


def repeat(
    update: Callable[[Factors], Factors],
    error: Callable[[Matrix, Matrix], Matrix],
    start: Factors,
    tol: float,
    least_error: Matrix,
    limits: tuple[int, int],
) -> Iterated:
    """Until a round lowers the error by less than `tol` of itself, or of `least_error`.

    Plain updates can creep along one direction for thousands of iterations. So each round starts
    further along the last one's way (Nesterov's momentum), and is undone if that did harm.
    """
    max_iter, expected_iter = limits
    rounds, rest = divmod(max_iter, CHECK_EVERY)
    if not (tol and rounds):
        return Iterated(iterate(update, start, max_iter).state, full((), max_iter), full((), False))

    def one_round(old: _Round) -> _Round:
        push = maximum(old.streak - 1, 0) / (old.streak + 2)
        pushed = tuple(
            maximum(now + push * (now - earlier), LEAST_KEPT * now)
            for now, earlier in ((old.W, old.earlier_W), (old.H, old.earlier_H))
        )
        W, H = iterate(update, pushed, CHECK_EVERY).state
        reached = error(W, H)
        helped = (reached <= old.error) | (push == 0)
        return _Round(
            where(helped, W, old.W),
            where(helped, H, old.H),
            old.W,
            old.H,
            where(helped, reached, old.error),
            where(helped, old.streak + 1, 0),
            helped & (old.error - reached <= tol * maximum(reached, least_error)),
        )

    first = _Round(*start, *start, error(*start), full((), 0), full((), False))
    expected_rounds = min(-(-expected_iter // CHECK_EVERY), rounds)
    (W, H, *_), done, converged = iterate(
        one_round, first, rounds, lambda _, new: new.is_converged, expected_rounds
    )
    if rest:
        last_W, last_H = iterate(update, (W, H), rest).state
        W, H = where(converged, W, last_W), where(converged, H, last_H)
    return Iterated((W, H), where(converged, done * CHECK_EVERY, max_iter), converged)
