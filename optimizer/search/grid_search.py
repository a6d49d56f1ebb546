"""Searches the grid of bids and spot node counts, for one set of primary nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Self

import numpy as np

from cumulon.optimizer.markets.market import NO_BID, PricePaths, Traits
from cumulon.optimizer.model.syncs import SyncPlaces, Syncs
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.bids import bid_ladder
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import OneBidSimulator
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.replay import ReplaySimulator
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.tiles.grid import Floats

REFINEMENTS = 2
NEARBY_RATIOS = (0.5, 0.75, 1, 1.35, 2, 3)


class GridSearch(ABC):
    def __init__(
        self,
        problem: Problem,
        clusters: Clusters,
        budget: float,
        delay_hours: float = 0,
        rough: bool = False,
    ) -> None:
        """A `rough` search is quick, and only compares counts of primary nodes, or delays."""
        self.problem, self.clusters, self.delay_hours = problem, clusters, delay_hours
        self.budget, self.is_rough = budget, rough
        self.cells: list[Cell] = []
        self.workload = cache(self._workload)
        self._places = SyncPlaces.of(problem.template)
        usual, high = bid_ladder(
            problem.market.start_price, clusters.transient_machine.on_demand_price
        )
        has_bidding = Traits.of(problem.market).has_bidding
        self.usual_bids, self.bids = (usual, usual + high) if has_bidding else ([NO_BID], [NO_BID])
        self._found: dict[int, list[Cell]] = {}

    @property
    @abstractmethod
    def coarse_counts(self) -> int | None:
        """How many node counts to begin with, if not all."""

    @property
    def shortcuts(self) -> str:
        """What was skipped because the program is long, in words for a warning."""
        return ""

    @abstractmethod
    def fresh_simulator(
        self, rng: np.random.Generator | None = None
    ) -> OneBidSimulator | ReplaySimulator:
        """On traces that the search has not seen."""

    @abstractmethod
    def with_better_syncs(self, cell: Cell) -> Cell:
        """With better syncs, if a search that is too slow for every cell finds any."""

    def run(
        self, on_progress: Callable[[float], None] = lambda _: None, counts: Sequence[int] = ()
    ) -> Self:
        """Over `counts` of spot nodes, or by default those that the problem allows."""
        most, coarse = self.clusters.most_transient, self.coarse_counts
        skips_counts = coarse is not None and (most > coarse or bool(self.problem.likely_transient))
        counts = counts or (self._first_counts() if skips_counts else range(1, most + 1))
        fitting = self.prepare(counts, lambda share: on_progress(0.3 * share))
        if not fitting:
            return self
        self._fill(fitting, lambda share: on_progress(0.3 + 0.7 * share))
        for _ in range(self._refinements if skips_counts else 0):
            self._fill(self._counts_between(), lambda _: None)
        self.cells = self._finished()
        return self

    def prepare(
        self, counts: Sequence[int], on_progress: Callable[[float], None] = lambda _: None
    ) -> list[int]:
        """Draws traces that are long enough for those of `counts` that fit, and returns those."""
        fitting = []
        for done, count in enumerate(counts, 1):
            if self.clusters[count]:
                fitting.append(count)
            on_progress(done / len(counts))
        workloads = [self.workload(count) for count in fitting] or [self.clusters.alone.workload]
        self._edges = self._edges_for(workloads)
        if fitting:
            self._prepare()
        return fitting

    def can_price(self, transient: int) -> bool:
        return bool(self.clusters[transient]) and self._is_covered(self.workload(transient))

    def syncs_for(self, transient: int, bid: float) -> Syncs:
        """Those of the search's cell or, if it skipped that one, those that it would have taken."""
        tried = (cell.syncs for cell in self._found.get(transient, ()) if cell.bid == bid)
        syncs = next(tried, None)
        return self._untried_syncs(transient, bid) if syncs is None else syncs

    @abstractmethod
    def _untried_syncs(self, transient: int, bid: float) -> Syncs: ...

    def _first_counts(self) -> list[int]:
        most = self.clusters.most_transient
        if likely := self.problem.likely_transient:
            spaced = likely * np.array(NEARBY_RATIOS[1:-1] if self.is_rough else NEARBY_RATIOS)
        else:
            spaced = np.geomspace(1, most, self.coarse_counts or 1)
            if self.clusters.machine.disk_bytes_per_second:
                # The cost drops where memory first holds all tiles, and even steps may miss that.
                roomy = self.clusters.alone.nodes_without_spills + 1 - self.clusters.primary
                spaced = np.append(spaced, max(roomy, 1))
        return sorted({min(max(round(count), 1), most) for count in spaced} - {0})

    def paths(self, rng: np.random.Generator) -> PricePaths:
        problem = self.problem
        return draw_paths(problem.market, self._edges, problem.simulations, rng, self.delay_hours)

    @property
    def _refinements(self) -> int:
        return REFINEMENTS

    @abstractmethod
    def _edges_for(self, workloads: Sequence[Workload]) -> Floats: ...

    @abstractmethod
    def _prepare(self) -> None:
        """Draw the search's traces."""

    @abstractmethod
    def _fill(self, counts: Sequence[int], on_progress: Callable[[float], None]) -> None:
        """Find each count's cells, one for each bid."""

    def _finished(self) -> list[Cell]:
        return [cell for _, row in sorted(self._found.items()) for cell in row]

    def _workload(self, transient: int) -> Workload:
        workload = self.clusters[transient]
        assert workload
        return workload.after(self.delay_hours)

    def _rngs(self) -> list[np.random.Generator]:
        return np.random.default_rng(self.problem.seed).spawn(2)

    def _ranked(self, cells: Iterable[Cell]) -> list[Cell]:
        sigma = self.problem.least_chance
        return sorted(cells, key=lambda c: (not c.is_feasible(sigma), c.expected_cost))

    def _best_counts(self) -> list[int]:
        return [
            c.transient for c in self._ranked(self._ranked(row)[0] for row in self._found.values())
        ]

    def _counts_between(self) -> list[int]:
        """New counts that halve the gaps on either side of the two best."""
        tried, counts = sorted(self._found), set()
        for best in self._best_counts()[:2]:
            at = tried.index(best)
            counts |= {(best + other) // 2 for other in tried[max(at - 1, 0) : at + 2]}
        return list(filter(self.can_price, sorted(counts - {*tried})))

    def _is_covered(self, workload: Workload) -> bool:
        return True
