"""The plans that no other beats in both expected cost and the chance of keeping the budget."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.tiles.units import dollar_places

MAX_CONTENDERS = 12
ALMOST_SURE = 0.999
"""Reports show all chances between this and 1 alike."""


class FrontierPoint(NamedTuple):
    """A plan that no other beats in both expected cost and risk."""

    transient: int
    bid: float | None
    syncs: list[int]
    expected_cost: float
    p_within_budget: float
    cost_p95: float
    cost_worst_5: float
    expected_hours: float
    is_recommended: bool = False

    @classmethod
    def of(
        cls, cell: Cell | None, outcomes: Outcomes, budget: float, start_up_hours: float
    ) -> "FrontierPoint":
        return cls(
            cell.transient if cell else 0,
            cell.stated_bid if cell else None,
            [sync.job for sync in cell.syncs] if cell else [],
            outcomes.expected_cost,
            outcomes.chance_within(budget),
            outcomes.cost_p95,
            outcomes.cost_worst_5,
            start_up_hours + float(outcomes.hours.mean()),
        )


def contenders(by_cost: Sequence[Cell], sigma: float) -> list[Cell]:
    """A few cells that the search's own figures put on the frontier, on both sides of `sigma`."""
    steps: list[Cell] = []
    for cell in by_cost:
        if not steps or cell.p_within_budget > steps[-1].p_within_budget:
            steps.append(cell)
    risky = [cell for cell in steps if cell.p_within_budget < sigma]
    safe = steps[len(risky) :]
    risky = _spread(risky, max(MAX_CONTENDERS // 2, MAX_CONTENDERS - len(safe)))
    return risky + _spread(safe, MAX_CONTENDERS - len(risky))


def _spread(steps: list[Cell], count: int) -> list[Cell]:
    if len(steps) <= count:
        return steps
    chances = [cell.p_within_budget for cell in steps]
    wanted = np.linspace(chances[0], chances[-1], count)
    return [steps[at] for at in np.unique(np.searchsorted(chances, wanted))]


def frontier(
    recommended: FrontierPoint, others: Iterable[FrontierPoint], least_chance: float
) -> list[FrontierPoint]:
    """Cheapest first. Each plan costs more than the one before and is safer, by enough to show.

    A plan that is cheaper than the recommended one and seems safe enough is left out. It failed
    another of the checks, or else the simulation cannot tell it from the recommended one."""
    places = dollar_places(recommended.expected_cost)

    def shown_chance(point: FrontierPoint) -> float:
        chance = point.p_within_budget
        return (ALMOST_SURE + 1) / 2 if ALMOST_SURE < chance < 1 else round(chance, 3)

    def is_step(low: FrontierPoint, high: FrontierPoint) -> bool:
        is_dearer = round(low.expected_cost, places) < round(high.expected_cost, places)
        # No simulation shows that a plan with spot nodes is certain.
        is_told_apart = not (high.transient and low.p_within_budget > ALMOST_SURE)
        return is_dearer and is_told_apart and shown_chance(low) < shown_chance(high)

    cheaper: list[FrontierPoint] = []
    dearer = [recommended._replace(is_recommended=True)]
    for point in sorted(others, key=lambda p: (round(p.expected_cost, places), -p.p_within_budget)):
        if point.p_within_budget < least_chance and is_step(point, recommended):
            if not cheaper or is_step(cheaper[-1], point):
                cheaper.append(point)
        elif is_step(dearer[-1], point):
            dearer.append(point)
    return cheaper + dearer
