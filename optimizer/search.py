"""The grid of bids and node counts, with the paper's two-phase greedy syncs in each cell."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from cumulon.optimizer.curves import Syncs
from cumulon.optimizer.markets.paths import Floats

MAX_STEPS_TO_TWICE_ON_DEMAND = 50
MAX_BID_RATIO = 10
"""Of on-demand; EC2 took no higher bids."""
HIGH_BID_GROWTH = 1.06
STILL_MOVING = 1e-4
GAIN_FLOOR = 1e-9
"""A smaller relative gain is rounding, and no reason for a sync."""


class Evaluator(Protocol):
    """Prices the plans of one cluster, for several sets of syncs at a time."""

    def expected_costs(self, bid: float, sync_sets: Sequence[Syncs]) -> Floats: ...

    def chances_within(self, budget: float, bid: float, sync_sets: Sequence[Syncs]) -> Floats: ...


class Cell(NamedTuple):
    transient: int
    bid: float
    syncs: Syncs
    expected_cost: float
    p_within_budget: float


@dataclass(frozen=True)
class Goal:
    budget: float
    sigma: float
    sync_choices: Syncs
    """The jobs after which a sync may come."""


def best_syncs(evaluator: Evaluator, transient: int, bid: float, goal: Goal) -> Cell:
    """Add the syncs that lower the expected cost; then, if need be, those that lower the risk."""
    options, score = _climb((), goal, lambda sets: -evaluator.expected_costs(bid, sets))
    # A set is always asked about among the same options, whose curves are then at hand.
    chances = partial(evaluator.chances_within, goal.budget, bid)
    cost, chance = -score, chances(options)[0]
    if chance < goal.sigma:
        options, chance = _climb(options[0], goal, chances)
        cost = evaluator.expected_costs(bid, options)[0]
    return Cell(transient, bid, options[0], float(cost), float(chance))


def _climb(
    syncs: Syncs, goal: Goal, score: Callable[[Sequence[Syncs]], Floats]
) -> tuple[Sequence[Syncs], float]:
    """Add syncs while the score rises. Returns the last options, best first, and its score."""
    while True:
        options = _with_one_more(syncs, goal.sync_choices)
        scores = score(options)
        margin = GAIN_FLOOR * abs(scores[0])
        best = int(np.argmax(scores >= scores.max() - margin))
        if best == 0:
            return options, scores[0]
        syncs = options[best]


@lru_cache(maxsize=4096)
def _with_one_more(syncs: Syncs, choices: Syncs) -> tuple[Syncs, ...]:
    """The set as it is, and then with each further sync."""
    return syncs, *(tuple(sorted((*syncs, job))) for job in choices if job not in syncs)


def bid_ladder(start_price: float, on_demand_price: float) -> tuple[list[float], list[float]]:
    """The bids up to twice on-demand, which are all tried, and those that may follow.

    The step is a cent for the paper's machine, and in proportion for others. Later bids grow
    by a share instead, since a cent means little up there.
    """
    least_step = 2 * on_demand_price / MAX_STEPS_TO_TWICE_ON_DEMAND
    decade = 10.0 ** math.floor(math.log10(least_step))
    step = next(decade * digit for digit in (1, 2, 5, 10) if decade * digit >= least_step)
    first, usual, last = (
        math.ceil(round(price / step, 6))
        for price in (start_price, 2 * on_demand_price, MAX_BID_RATIO * on_demand_price)
    )
    rungs = list(range(first, max(first, usual) + 1))
    always = len(rungs)
    while (rung := math.ceil(rungs[-1] * HIGH_BID_GROWTH)) < last:
        rungs.append(rung)
    bids = [round(rung * step, 10) for rung in rungs]
    return bids[:always], bids[always:]


def search_grid(
    evaluator_for: Callable[[int], Evaluator],
    transients: Sequence[int],
    ladder: tuple[list[float], list[float]],
    goal: Goal,
    on_progress: Callable[[float], None],
) -> list[Cell]:
    """Fill the grid, going past twice on-demand while the best node count's cost still moves."""

    def fill(bids: list[float], first_share: float, share: float) -> list[Cell]:
        cells = []
        for done, transient in enumerate(transients, 1):
            # One node count at a time, so that its curves serve every bid and are then let go.
            evaluator = evaluator_for(transient)
            cells += [best_syncs(evaluator, transient, bid, goal) for bid in bids]
            on_progress(first_share + share * done / len(transients))
        return cells

    usual, further = ladder
    cells = fill(usual, 0, 0.6)
    top = (cell for cell in cells if cell.bid == usual[-1])
    last = min(top, key=lambda cell: cell.expected_cost)
    evaluator, higher = evaluator_for(last.transient), []
    for bid in further:
        cell = best_syncs(evaluator, last.transient, bid, goal)
        if abs(cell.expected_cost - last.expected_cost) < STILL_MOVING * last.expected_cost:
            break
        higher.append(bid)
        last = cell
    return sorted(cells + fill(higher, 0.6, 0.4))
