"""Picks a search's winner. The best of many noisy estimates is too optimistic, so it must also hold
on traces that the search did not see."""

from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.grid_search import GridSearch
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.optimizer.simulation.replay import ReplaySimulator
from cumulon.plans.provisioning import Provisioning
from cumulon.tiles.grid import Floats

MAX_CHECKS = 400
FRONTIER_POINTS = 12


class SpotPlan(NamedTuple):
    """A cell of the grid, played on fresh traces."""

    cell: Cell
    workload: Workload
    outcomes: Outcomes
    cost_by_hit_time: tuple[Floats, Floats] | None
    provisioning: Provisioning | None = None
    """None if it bids only once."""


class FrontierPoint(NamedTuple):
    """A plan that no other beats in both expected cost and risk."""

    transient: int
    bid: float | None
    syncs: list[int]
    expected_cost: float
    p_within_budget: float
    cost_p95: float
    cost_worst_5: float

    @classmethod
    def of(cls, cell: Cell | None, outcomes: Outcomes, budget: float) -> "FrontierPoint":
        return cls(
            cell.transient if cell else 0,
            cell.stated_bid if cell else None,
            [sync.job for sync in cell.syncs] if cell else [],
            outcomes.expected_cost,
            outcomes.chance_within(budget),
            outcomes.cost_p95,
            outcomes.cost_worst_5,
        )


class Validator:
    def __init__(self, search: GridSearch, baseline_cost: float, budget: float) -> None:
        self.simulator = search.fresh_simulator()
        self._search, self._baseline_cost, self._budget = search, baseline_cost, budget
        self._workload = search.workload
        self._play = lru_cache(16)(self._play_anew)
        self._cheaper = [
            cell
            for cell in sorted(
                search.cells, key=lambda c: round(c.expected_cost / baseline_cost, 9)
            )
            if cell.expected_cost < baseline_cost and cell.meets_deadline
        ]

    def winner(self) -> SpotPlan | None:
        """Of the plans that the noise cannot tell from the cheapest, the one with the fewest nodes
        and then the lowest bid."""
        safe = [c for c in self._cheaper if c.is_feasible(self._search.problem.least_chance)]
        # Where many fail, neighbours fail alike, so the steps grow.
        ranks = np.unique(np.geomspace(1, len(safe), MAX_CHECKS).astype(int)) - 1 if safe else []
        cheapest = next((safe[at] for at in ranks if self._holds(safe[at], np.inf)), None)
        if cheapest is None:
            return None
        outcomes = self._play(cheapest)
        noise = outcomes.cost_error
        equals = (cell for cell in safe if cell.expected_cost <= cheapest.expected_cost + noise)
        leanest = islice(sorted(equals), MAX_CHECKS)
        most = outcomes.expected_cost + noise
        chosen = next((cell for cell in leanest if self._holds(cell, most)), cheapest)
        improved = self._search.with_better_syncs(chosen)
        return self.examine(improved if self._holds(improved, most) else chosen)

    def examine(self, cell: Cell) -> SpotPlan:
        plan = self._workload(cell.transient), cell.bid, cell.syncs
        curve = known = None
        if not isinstance(self.simulator, ReplaySimulator):
            curve = self.simulator.cost_by_hit_time(*plan)
        elif not self._search.problem.one_bid:
            reserve = self._search.clusters.work_profile(plan[0], cell.syncs).reserve
            known = replace(self.simulator.provisioning(cell.bid), reserve=reserve)
        return SpotPlan(cell, plan[0], self._play(cell), curve, known)

    def frontier(self, baseline: Outcomes, winner: SpotPlan | None) -> list[FrontierPoint]:
        """Cheapest first."""
        cells: list[Cell] = []
        for cell in self._cheaper:
            if not cells or cell.p_within_budget > cells[-1].p_within_budget:
                cells.append(cell)
        if cells:
            chances = [cell.p_within_budget for cell in cells]
            wanted = np.linspace(chances[0], chances[-1], FRONTIER_POINTS)
            cells = [cells[at] for at in np.unique(np.searchsorted(chances, wanted))]
        points = [FrontierPoint.of(None, baseline, self._budget)]
        for cell in dict.fromkeys([*cells, *([winner.cell] if winner else [])]):
            points.append(FrontierPoint.of(cell, self._play(cell), self._budget))
        return sorted(points, key=lambda point: point.expected_cost)

    def _play_anew(self, cell: Cell) -> Outcomes:
        return self.simulator.play(self._workload(cell.transient), cell.bid, cell.syncs)

    def _holds(self, cell: Cell, most_cost: float) -> bool:
        outcomes = self._play(cell)
        cost, chance = outcomes.expected_cost, outcomes.chance_within(self._budget)
        saves = cost + 2 * outcomes.cost_error < self._baseline_cost * (1 - 1e-9)
        problem = self._search.problem
        is_safe = chance >= problem.least_chance and not outcomes.misses(problem.allowed_hours)
        if problem.time_limit_hours:
            is_safe &= outcomes.hours_p95 <= problem.time_limit_hours
        return saves and cost <= most_cost and is_safe
