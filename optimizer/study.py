"""The grid of bids and spot node counts, beside one set of primary nodes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from cumulon.optimizer.bids import bid_ladder
from cumulon.optimizer.curves import CurveEvaluator, Terms
from cumulon.optimizer.markets.paths import PricePaths
from cumulon.optimizer.outcomes import BUDGET_SLACK, Trial
from cumulon.optimizer.problem import Problem
from cumulon.optimizer.search import Cell, Choice, SyncSearch
from cumulon.optimizer.sizing import OnDemand
from cumulon.optimizer.splitting import ClusterSize, Splitter
from cumulon.optimizer.storage import live_bytes, require_room
from cumulon.optimizer.syncs import SyncPlaces, Syncs
from cumulon.optimizer.timeline import make_timeline
from cumulon.optimizer.timing import build_workload
from cumulon.optimizer.traces import Traces, draw_paths, time_edges
from cumulon.optimizer.workload import Workload
from cumulon.tiles.errors import TooLargeError

FULL_SEARCH_JOBS = 24
"""Past this, node counts are thinned out."""
FULL_SEARCH_PLACES = 16
"""Past this, cells start from regular patterns of syncs, and only the best are improved."""
EXHAUSTIVE_PLACES = 12
COARSE_COUNTS = 14
REFINEMENTS = 2
POLISHED_COUNTS, POLISHED_BIDS = 3, 3
POLISHING_JOB_STEPS = 2000
STILL_MOVING = 1e-4


class Clusters:
    """Workloads for one set of primary nodes, with any number of spot nodes."""

    def __init__(self, problem: Problem, alone: OnDemand) -> None:
        self.alone, self._problem = alone, problem
        self.transient_machine = problem.transient_machine_for(alone.machine)
        self._splitter = Splitter(
            problem.template, alone.machine, False, self.transient_machine, problem.policy
        )
        self._known: dict[int, Workload | None] = {}

    def __getitem__(self, transient: int) -> Workload | None:
        """None if its tasks or its tiles would not fit."""
        if transient not in self._known:
            self._known[transient] = None
            with suppress(TooLargeError):
                self._known[transient] = self._build(transient)
        return self._known[transient]

    def _build(self, transient: int) -> Workload | None:
        primary, their_tiling = self.alone.nodes, self.alone.workload.layout.tiling
        size = ClusterSize(primary, transient)
        workload = build_workload(self._splitter, size, self._problem.tile, their_tiling)
        require_room(workload.layout, primary * self.alone.machine.store_bytes, primary, True)
        held_bytes = (1 - workload.primary_share) * live_bytes(workload.layout)
        fits = held_bytes <= transient * self.transient_machine.store_bytes
        return workload.no_faster_alone_than(self.alone.hours) if fits else None


class Study:
    def __init__(
        self,
        problem: Problem,
        clusters: Clusters,
        budget: float,
        delay_hours: float = 0,
        rough: bool = False,
    ) -> None:
        """A `rough` one only ranks its primary nodes and delay against others."""
        self.problem, self.clusters, self.delay_hours = problem, clusters, delay_hours
        self.cells: list[Cell] = []
        self._price = clusters.alone.machine.on_demand_price
        self._terms = Terms(self._price, budget * BUDGET_SLACK, problem.deadline_hours or np.inf)
        self._places = SyncPlaces.of(problem.template)
        self._jobs = len(make_timeline(problem.template).occurrences)
        self._is_rough = rough
        self.thins_counts = problem.max_transient > COARSE_COUNTS and (
            rough or (self._jobs > FULL_SEARCH_JOBS and not problem.thorough)
        )
        self.uses_patterns = len(self._places.choices) > FULL_SEARCH_PLACES and (
            rough or not problem.thorough
        )
        self._patterns = self._places.patterns() if self.uses_patterns else []
        ladder = bid_ladder(problem.market.start_price, clusters.transient_machine.on_demand_price)
        self.usual_bids, self.bids = ladder[0], ladder[0] + ladder[1]
        self._choices: dict[int, Choice] = {}
        self._found: dict[int, list[Cell]] = {}

    def workload(self, transient: int) -> Workload:
        workload = self.clusters[transient]
        assert workload
        return workload.after(self.delay_hours)

    def search(
        self, on_progress: Callable[[float], None] = lambda _: None, counts: Sequence[int] = ()
    ) -> "Study":
        """Over `counts` of spot nodes, or by default those that the problem allows."""
        most = self.problem.max_transient
        spaced = np.geomspace(1, most, COARSE_COUNTS).round().astype(int).tolist()
        counts = counts or (sorted(set(spaced)) if self.thins_counts else range(1, most + 1))
        fitting = []
        for done, count in enumerate(counts, 1):
            fitting += [count] * bool(self.clusters[count])
            on_progress(0.3 * done / len(counts))
        workloads = [self.workload(count) for count in fitting] or [self.clusters.alone.workload]
        self._edges = time_edges(workloads, self.problem.billing)
        if not fitting:
            return self
        self._traces = Traces(self.paths(self._rngs()[0]), self.problem.billing, self.bids)
        for done, count in enumerate(fitting, 1):
            self._fill(count)
            on_progress(0.3 + 0.7 * done / len(fitting))
        for _ in range(REFINEMENTS * self.thins_counts):
            self._refine_counts()
        if self.uses_patterns and not self._is_rough:
            self._polish_best()
        self.cells = self._without_idle_bids(
            [c for _, row in sorted(self._found.items()) for c in row]
        )
        return self

    def paths(self, rng: np.random.Generator) -> PricePaths:
        problem = self.problem
        return draw_paths(problem.market, self._edges, problem.simulations, rng, self.delay_hours)

    def fresh_trial(self, rng: np.random.Generator | None = None) -> Trial:
        """On traces that the search has not seen."""
        rng = rng or self._rngs()[1]
        return Trial(Traces(self.paths(rng), self.problem.billing, self.bids), self._price, rng)

    def perfected(self, cell: Cell) -> Cell:
        """With the best of all sets of syncs, if they are few enough to try."""
        if len(self._places.choices) > EXHAUSTIVE_PLACES:
            return cell
        search, choice = self.sync_search(cell.transient), {self.bids.index(cell.bid): cell.syncs}
        return search.cells(search.best_of(self._places.all_sets(), choice))[0]

    def sync_search(self, transient: int) -> SyncSearch:
        evaluator = CurveEvaluator(self.workload(transient), self._traces, self._terms)
        steps = max(3, POLISHING_JOB_STEPS // self._jobs) if self.uses_patterns else None
        return SyncSearch(evaluator, self._places, self.problem.least_chance, steps)

    def _rngs(self) -> list[np.random.Generator]:
        return np.random.default_rng(self.problem.seed).spawn(2)

    def _fill(self, transient: int) -> None:
        search, bids = self.sync_search(transient), range(len(self.bids))
        if self.uses_patterns:
            choice = search.best_of(self._patterns, dict.fromkeys(bids, ()))
        else:
            choice = search.improved(search.greedy(bids))
        self._choices[transient], self._found[transient] = choice, search.cells(choice)

    def _ranked(self, cells: Iterable[Cell]) -> list[Cell]:
        sigma = self.problem.least_chance
        return sorted(cells, key=lambda c: (not c.is_feasible(sigma), c.expected_cost))

    def _best_counts(self) -> list[int]:
        return [
            c.transient for c in self._ranked(self._ranked(row)[0] for row in self._found.values())
        ]

    def _refine_counts(self) -> None:
        """Halve the gaps on either side of the two best."""
        tried = sorted(self._found)
        for best in self._best_counts()[:2]:
            at = tried.index(best)
            for count in {(best + other) // 2 for other in tried[max(at - 1, 0) : at + 2]}:
                is_new = count not in self._found and self.clusters[count]
                if is_new and self.workload(count).longest_hours < self._edges[-1]:
                    self._fill(count)

    def _polish_best(self) -> None:
        """Improve the best cells, from their patterns and from no sync. Offer all the results."""
        polished: dict[Syncs, None] = {}
        for count in self._best_counts()[:POLISHED_COUNTS]:
            search, best = self.sync_search(count), self._ranked(self._found[count])[:POLISHED_BIDS]
            start = {self.bids.index(cell.bid): cell.syncs for cell in best}
            for choice in (start, search.greedy(start)):
                polished |= dict.fromkeys(search.improved(choice).values())
        for count, choice in self._choices.items():
            search = self.sync_search(count)
            self._found[count] = search.cells(search.best_of(list(polished), choice))

    def _without_idle_bids(self, cells: list[Cell]) -> list[Cell]:
        """Past twice on-demand, keep bids only while the best node count's cost still moves."""
        top = len(self.usual_bids) - 1
        row = min(self._found.values(), key=lambda row: row[top].expected_cost)
        for last, cell in zip(row[top:], row[top + 1 :], strict=False):
            if abs(cell.expected_cost - last.expected_cost) < STILL_MOVING * last.expected_cost:
                return [each for each in cells if each.bid <= last.bid]
        return cells
