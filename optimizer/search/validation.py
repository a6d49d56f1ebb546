"""Picks a search's winner. The best of many noisy estimates is too optimistic, so it must also hold
on traces that the search did not see."""

from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.frontier import FrontierPoint, contenders, frontier
from cumulon.optimizer.search.grid_search import GridSearch
from cumulon.optimizer.search.replay_search import ReplaySearch
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.optimizer.simulation.replay import ReplaySimulator
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.plans.provisioning import Provisioning
from cumulon.tiles.grid import Floats

MAX_CHECKS = 400
CALM_TRACES = 1000


class SpotPlan(NamedTuple):
    """A cell of the grid, played on fresh traces."""

    cell: Cell
    workload: Workload
    outcomes: Outcomes
    cost_by_hit_time: tuple[Floats, Floats] | None
    provisioning: Provisioning | None = None
    """None if it bids only once."""
    zones: tuple[str, ...] = ()
    """Those that it may use, the best first."""


class Waiting(NamedTuple):
    """How a run waits for spot nodes."""

    is_patient: bool = False
    take_price: float | None = None
    for_best_zone: bool = False


USUAL, PATIENT = Waiting(), Waiting(is_patient=True)


class Validator:
    def __init__(self, search: GridSearch, baseline_cost: float, budget: float) -> None:
        self.simulator = search.fresh_simulator()
        self.search, self._baseline_cost, self._budget = search, baseline_cost, budget
        self._workload = search.workload
        self._played = lru_cache(16)(self._play_anew)
        self._waiting = USUAL
        self._contenders_by_waiting: dict[Waiting, list[tuple[Cell, Outcomes]]] = {}
        self._cheaper = [
            cell
            for cell in sorted(
                search.cells, key=lambda c: round(c.expected_cost / baseline_cost, 9)
            )
            if cell.expected_cost < baseline_cost and cell.meets_deadline
        ]

    def winner(self, least_chance: float) -> SpotPlan | None:
        """The search's choice, unless the fresh traces show that another plan is clearly cheaper,
        or is cheaper and clearly safer."""
        chosen = self._chosen(least_chance)

        def is_better(other: Outcomes) -> bool:
            if not chosen:
                return True
            own, budget = chosen.outcomes, self._budget
            gain = other.chance_within(budget) - own.chance_within(budget)
            is_safer = gain > 2 * self.search.problem.chance_error
            margin = 1e-9 * own.expected_cost + (0 if is_safer else 2 * own.cost_error)
            return other.expected_cost < own.expected_cost - margin

        for cell, outcomes in self._contenders():
            is_hopeful = is_better(outcomes) and self._is_safe(outcomes, least_chance)
            if is_hopeful and self._holds(cell, np.inf, least_chance, self._waiting_for(cell)):
                return self.examine_like_winner(cell)
        return chosen

    def _chosen(self, least_chance: float) -> SpotPlan | None:
        """Of the plans that the noise cannot tell from the cheapest, the one with the fewest nodes
        and then the lowest bid."""

        def holds(cell: Cell, most_cost: float) -> bool:
            return self._holds(cell, most_cost, least_chance)

        safe = [cell for cell in self._cheaper if cell.is_feasible(least_chance)]
        # Where many fail, neighbours fail alike, so the steps grow.
        ranks = np.unique(np.geomspace(1, len(safe), MAX_CHECKS).astype(int)) - 1 if safe else []
        cheapest = next((safe[at] for at in ranks if holds(safe[at], np.inf)), None)
        if cheapest is None:
            return None
        outcomes = self._play(cheapest)
        noise = outcomes.cost_error
        equals = (cell for cell in safe if cell.expected_cost <= cheapest.expected_cost + noise)
        leanest = islice(sorted(equals), MAX_CHECKS)
        most = outcomes.expected_cost + noise
        chosen = next((cell for cell in leanest if holds(cell, most)), cheapest)
        improved = self.search.with_better_syncs(chosen)
        chosen = improved if holds(improved, most) else chosen
        plans = [(chosen, USUAL)]
        if self.search.problem.time_limit_hours and not self.search.clusters.primary:
            # Where losses are rare, a run can wait them out and still be in time often enough.
            cells = dict.fromkeys([chosen, chosen._replace(syncs=())])
            plans += [(c, PATIENT) for c in cells if self._holds(c, most, least_chance, PATIENT)]
        if isinstance(self.search, ReplaySearch) and (price := self.search.take_price(chosen)):
            waiting = Waiting(take_price=price)
            plans += [(chosen, waiting)] if self._holds(chosen, most, least_chance, waiting) else []
        if self._may_wait_for_best_zone(chosen):
            # Waiting is nearly free, where a move to a less steady zone brings further losses.
            tries = [(cell, waiting._replace(for_best_zone=True)) for cell, waiting in plans]
            plans += [(c, w) for c, w in tries if self._holds(c, most, least_chance, w)]
        chosen, self._waiting = min(plans, key=lambda plan: self._play(*plan).expected_cost)
        return self.examine(chosen, self._waiting)

    def examine(self, cell: Cell, waiting: Waiting = USUAL) -> SpotPlan:
        plan = self._workload(cell.transient), cell.bid, cell.syncs
        curve = known = None
        if not isinstance(self.simulator, ReplaySimulator):
            curve = self.simulator.cost_by_hit_time(*plan)
        elif not self.search.problem.one_bid:
            reserve = self.search.clusters.work_profile(plan[0], cell.syncs).reserve
            known = replace(self._known(cell, waiting), reserve=reserve)
        zones = tuple(zone.name for zone in known.zones) if known else ()
        if isinstance(self.simulator, ReplaySimulator):
            zones = zones or self.simulator.ranked_zones(cell.bid)[:1]
        return SpotPlan(cell, plan[0], self._play(cell, waiting), curve, known, zones)

    def frontier(
        self, on_demand: Outcomes, winner: SpotPlan | None, least_chance: float
    ) -> list[FrontierPoint]:
        """All of its plans meet the same traces."""
        terms = self._budget, self.search.problem.start_up_hours
        alone = FrontierPoint.of(None, on_demand, *terms)
        others = [FrontierPoint.of(*each, *terms) for each in self._contenders()]
        if not winner:
            return frontier(alone, others, least_chance)
        recommended = FrontierPoint.of(winner.cell, winner.outcomes, *terms)
        return frontier(recommended, [alone, *others], least_chance)

    def examine_like_winner(self, cell: Cell) -> SpotPlan:
        """The cell's run waits for spot nodes as the winner's does, so that the two compare."""
        return self.examine(cell, self._waiting_for(cell))

    def is_sure_of(self, cell: Cell, least_chance: float) -> bool:
        """Whether it passes all that a winner must: on the search's traces too, if it met them."""
        tried = (each for each in self.search.cells if each[:2] == cell[:2])
        if not all(each.is_feasible(least_chance) for each in tried):
            return False
        return self._holds(cell, np.inf, least_chance, self._waiting_for(cell))

    def _waiting_for(self, cell: Cell) -> Waiting:
        waiting = self._waiting
        if waiting.for_best_zone and not self._may_wait_for_best_zone(cell):
            waiting = waiting._replace(for_best_zone=False)
        if (waiting.take_price or 0) >= cell.bid:
            waiting = waiting._replace(take_price=None)
        outcomes = self._play(cell, waiting)
        if self._is_safe(outcomes, 0):
            return waiting
        usual = self._play(cell)
        is_better = self._is_safe(usual, 0) or usual.expected_cost < outcomes.expected_cost
        return USUAL if is_better else waiting

    def _contenders(self) -> list[tuple[Cell, Outcomes]]:
        """Those that are in time, the cheapest first. A rough search has none."""
        if self.search.is_rough:
            return []
        if self._waiting not in self._contenders_by_waiting:
            cells = contenders(self._cheaper, self.search.problem.sigma)
            played = ((cell, self._play(cell, self._waiting_for(cell))) for cell in cells)
            timely = [each for each in played if self._is_safe(each[1], 0)]
            timely.sort(key=lambda each: each[1].expected_cost)
            self._contenders_by_waiting[self._waiting] = timely
        return self._contenders_by_waiting[self._waiting]

    def _play(self, cell: Cell, waiting: Waiting = USUAL) -> Outcomes:
        return self._played(cell, waiting)

    def _play_anew(self, cell: Cell, waiting: Waiting) -> Outcomes:
        plan = self._workload(cell.transient), cell.bid, cell.syncs
        if waiting != USUAL and isinstance(self.simulator, ReplaySimulator):
            return self.simulator.play(*plan, self._known(cell, waiting))
        return self.simulator.play(*plan)

    def _known(self, cell: Cell, waiting: Waiting) -> Provisioning:
        assert isinstance(self.simulator, ReplaySimulator)
        simulator, workload = self.simulator, self._workload(cell.transient)
        if waiting.is_patient:
            known = simulator.patient(cell.bid)
        else:
            known = simulator.provisioning(cell.bid, workload, cell.syncs)
        if waiting.for_best_zone:
            known = simulator.waiting_for_best_zone(cell.bid, known)
        return replace(known, take_price=waiting.take_price)

    def _may_wait_for_best_zone(self, cell: Cell) -> bool:
        """Not where the zones' losses are only assumed, since then they are all alike."""
        search = self.search
        if search.problem.zones_are_assumed or self._calm_simulator or search.clusters.primary:
            return False
        return len(self._known(cell, USUAL).zones) > 1

    def _holds(
        self, cell: Cell, most_cost: float, least_chance: float, waiting: Waiting = USUAL
    ) -> bool:
        outcomes = self._play(cell, waiting)
        cost = outcomes.expected_cost
        saves = cost + 2 * outcomes.cost_error < self._baseline_cost * (1 - 1e-9)
        if not (saves and cost <= most_cost and self._is_safe(outcomes, least_chance)):
            return False
        if not self._calm_simulator:
            return True
        plan = self._workload(cell.transient), cell.bid, cell.syncs, self._known(cell, waiting)
        return self._is_safe(self._calm_simulator.play(*plan), least_chance)

    def _is_safe(self, outcomes: Outcomes, least_chance: float) -> bool:
        problem = self.search.problem
        is_in_time = outcomes.hours_p95 <= (problem.time_limit_hours or np.inf)
        is_in_time &= not outcomes.misses(problem.allowed_hours)
        return is_in_time and outcomes.chance_within(self._budget) >= least_chance

    @cached_property
    def _calm_simulator(self) -> ReplaySimulator | None:
        """Fewer losses can cost more, since a provider waives the bill of a node that it reclaims
        early."""
        problem = self.search.problem
        calmer = Traits.of(problem.market).calmer
        if not (calmer and isinstance(self.simulator, ReplaySimulator)):
            return None
        rng, edges = np.random.default_rng(problem.seed), self.simulator.paths.edges_hours
        paths = draw_paths(calmer, edges, CALM_TRACES, rng, self.search.delay_hours)
        return ReplaySimulator(problem, self.search.clusters, paths, rng)
