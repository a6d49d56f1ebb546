"""How long equal tasks take on slots that each take the next one when they are free."""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from cumulon.tiles.grid import Floats


def makespan(
    tasks: NDArray[np.int64], slot_groups: Sequence[tuple[int, Floats]], spread: float
) -> Floats:
    """`slot_groups` has one or two pairs: a number of slots, and a task's seconds on one of them.
    `spread` is a task's standard deviation over its mean. Arrays run over candidate splits."""
    slots = sum(count for count, _ in slot_groups)
    slowest = slot_groups[0][1]
    if len(slot_groups) == 1:
        seconds = np.ceil(tasks / slots) * slowest
    else:
        seconds, slowest = (
            _on_unequal_slots(tasks, slot_groups),
            np.max([t for _, t in slot_groups], axis=0),
        )
    if not spread:
        return seconds
    # The job waits for the slowest of its last wave. Earlier waves put the slots out of step, but
    # by no more than a task; and a last wave that is not full goes to the slots that are ahead.
    waves = np.ceil(tasks / slots)
    last_wave = tasks - slots * (waves - 1)
    lag = spread * np.interp(np.log2(last_wave), *_expected_maxima())
    drift = (np.sqrt(waves) - 1) * lag * (2 * last_wave / slots - 1)
    result: Floats = seconds + slowest * np.maximum(lag + np.minimum(drift, 0.5), 0)
    return result


def _on_unequal_slots(
    tasks: NDArray[np.int64], slot_groups: Sequence[tuple[int, Floats]]
) -> Floats:
    """Find when the last task starts. Every slot that has started one by then must finish it."""
    (first_slots, first), (second_slots, second) = slot_groups
    slow, fast = np.maximum(first, second), np.minimum(first, second)
    slow_slots = np.where(first > second, first_slots, second_slots)
    fast_slots = first_slots + second_slots - slow_slots
    # That is within one slow task before the end of work that could be shared out perfectly.
    even_rounds = np.floor(tasks / (slow_slots + fast_slots * slow / fast))
    slow_rounds = np.maximum(even_rounds - [[0], [1]], 0)
    fast_rounds = np.ceil((tasks - slow_slots * (slow_rounds + 1)) / fast_slots) - 1
    start = np.maximum(slow_rounds * slow, fast_rounds * fast).min(axis=0) * (1 + 1e-12)
    finish: Floats = np.maximum(*((np.floor(start / each) + 1) * each for each in (slow, fast)))
    return finish


@cache
def _expected_maxima() -> tuple[Floats, Floats]:
    """Of 2**k standard normal draws, by Blom's formula."""
    counts = 2.0 ** np.arange(21)
    return np.log2(counts), np.array(
        [NormalDist().inv_cdf((n - 0.375) / (n + 0.25)) for n in counts]
    )
