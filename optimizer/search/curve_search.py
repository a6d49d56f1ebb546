"""The search for plans that bid once and lose all spot nodes together. Its cells share their cost
curves, so it can try every bid and node count."""

from bisect import bisect
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.timeline import make_timeline
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.grid_search import GridSearch
from cumulon.optimizer.search.sync_search import Cell, Choice, SyncSearch
from cumulon.optimizer.simulation.curves import CurveEvaluator
from cumulon.optimizer.simulation.outcomes import BUDGET_SLACK, OneBidSimulator
from cumulon.optimizer.simulation.traces import Traces, time_edges
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import format_count

FULL_SEARCH_JOBS = 24
"""Past this, node counts are sampled."""
FULL_SEARCH_PLACES = 16
"""Past this, cells start from regular patterns of syncs, and only the best are improved."""
EXHAUSTIVE_PLACES = 12
COARSE_COUNTS = CLIMBING_COUNTS = 14
POLISHED_COUNTS, POLISHED_BIDS = 3, 3
POLISHING_JOB_STEPS = 2000
NEGLIGIBLE_CHANGE = 1e-4


class CurveSearch(GridSearch):
    @cached_property
    def coarse_counts(self) -> int | None:
        is_long = self._jobs > FULL_SEARCH_JOBS and not self.problem.thorough
        return COARSE_COUNTS if self.is_rough or is_long else None

    @cached_property
    def uses_patterns(self) -> bool:
        is_quick = self.is_rough or not self.problem.thorough
        return is_quick and len(self._places.choices) > FULL_SEARCH_PLACES

    @property
    def shortcuts(self) -> str:
        skips_counts = self.problem.max_transient > (self.coarse_counts or np.inf)
        counts = format_count(len(self._found), "node count")
        syncs = ", and began with regular patterns of syncs" if self.uses_patterns else ""
        return f"tried {counts}{syncs}" if skips_counts or self.uses_patterns else ""

    def fresh_simulator(self, rng: np.random.Generator | None = None) -> OneBidSimulator:
        rng = rng or self._rngs()[1]
        return OneBidSimulator(Traces(self.paths(rng), self.problem.prices, self.bids), rng)

    def with_better_syncs(self, cell: Cell) -> Cell:
        """With the best of all sets of syncs, if they are few enough to try."""
        if len(self._places.choices) > EXHAUSTIVE_PLACES:
            return cell
        search, choice = self.sync_search(cell.transient), {self.bids.index(cell.bid): cell.syncs}
        return search.cells(search.best_of(self._places.all_sets(), choice))[0]

    def sync_search(self, transient: int) -> SyncSearch:
        budget, deadline = self.budget * BUDGET_SLACK, self.problem.allowed_hours or np.inf
        evaluator = CurveEvaluator(self.workload(transient), self._traces, budget, deadline)
        steps = max(3, POLISHING_JOB_STEPS // self._jobs) if self.uses_patterns else None
        return SyncSearch(evaluator, self._places, self.problem.least_chance, steps)

    @cached_property
    def _jobs(self) -> int:
        return len(make_timeline(self.problem.template).occurrences)

    @property
    def _refinements(self) -> int:
        """Down to single nodes, since one fewer often makes the same waves of tasks."""
        return super()._refinements if self.is_rough else self.problem.max_transient.bit_length()

    def _edges_for(self, workloads: Sequence[Workload]) -> Floats:
        return time_edges(workloads, self.problem.billing)

    def _is_covered(self, workload: Workload) -> bool:
        return bool(workload.longest_hours < self._edges[-1])

    def _prepare(self) -> None:
        self._traces = Traces(self.paths(self._rngs()[0]), self.problem.prices, self.bids)
        self._patterns = self._places.patterns() if self.uses_patterns else []
        self._choices: dict[int, Choice] = {}

    def _fill(self, counts: Sequence[int], on_progress: Callable[[float], None]) -> None:
        """Like counts want like syncs. So of many, only some climb to their own, and the others
        take the best of their two neighbours' sets."""
        climbers = list(counts)
        if len(counts) > CLIMBING_COUNTS and not (self.problem.thorough or self.uses_patterns):
            places = np.geomspace(1, len(counts), CLIMBING_COUNTS).round().astype(int)
            climbers = [counts[place - 1] for place in np.unique(places)]
        borrowers = sorted({*counts} - {*climbers})
        for done, count in enumerate([*climbers, *borrowers], 1):
            if done <= len(climbers):
                self._climb(count)
            else:
                after = bisect(climbers, count)
                below, above = (self._choices[each] for each in climbers[after - 1 : after + 1])
                search, sets = self.sync_search(count), {*below.values(), *above.values()}
                self._keep(count, search, search.best_of(sorted(sets), below))
            on_progress(done / len(counts))
        for count in {*self._best_counts()[:POLISHED_COUNTS]} & {*borrowers}:
            self._climb(count)

    def _climb(self, count: int) -> None:
        search = self.sync_search(count)
        self._keep(count, search, self._best_syncs(search, range(len(self.bids))))

    def _untried_syncs(self, transient: int, bid: float) -> Syncs:
        at = self.bids.index(bid)
        return self._best_syncs(self.sync_search(transient), [at])[at]

    def _best_syncs(self, search: SyncSearch, bids: Sequence[int]) -> Choice:
        if self.uses_patterns:
            return search.best_of(self._patterns, dict.fromkeys(bids, ()))
        return search.improved(search.greedy(bids))

    def _keep(self, count: int, search: SyncSearch, choice: Choice) -> None:
        self._choices[count], self._found[count] = choice, search.cells(choice)

    def _finished(self) -> list[Cell]:
        if self.uses_patterns and not self.is_rough:
            self._polish_best()
        return self._without_needless_bids(super()._finished())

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

    def _without_needless_bids(self, cells: list[Cell]) -> list[Cell]:
        """Past twice on-demand, keep bids only while the best node count's cost still moves."""
        top = len(self.usual_bids) - 1
        row = min(self._found.values(), key=lambda row: row[top].expected_cost)
        for last, cell in zip(row[top:], row[top + 1 :], strict=False):
            if (
                abs(cell.expected_cost - last.expected_cost)
                < NEGLIGIBLE_CHANGE * last.expected_cost
            ):
                return [each for each in cells if each.bid <= last.bid]
        return cells
