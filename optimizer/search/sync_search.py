"""Chooses the syncs of one cluster, by hill climbing. Bids with the same syncs share the work."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import NO_BID, Indices
from cumulon.optimizer.model.syncs import SyncPlaces, Syncs
from cumulon.optimizer.simulation.curves import CurveEvaluator
from cumulon.tiles.grid import Floats

GAIN_FLOOR = 1e-9
"""A smaller relative gain is rounding, and no reason for a sync."""
NEAR_MISS = 0.02
"""A cell whose chance is further from sigma is not worth improving."""
MAX_STEPS = 1000

Choice = dict[int, Syncs]
"""The syncs that are chosen for the index of each bid."""


class Cell(NamedTuple):
    """One plan in the grid of spot node counts and bids, with its simulated figures."""

    transient: int
    bid: float
    syncs: Syncs
    expected_cost: float
    p_within_budget: float
    meets_deadline: bool = True

    @property
    def stated_bid(self) -> float | None:
        return None if self.bid == NO_BID else self.bid

    def is_feasible(self, sigma: float) -> bool:
        return self.meets_deadline and self.p_within_budget >= sigma


class SyncSearch:
    def __init__(
        self, evaluator: CurveEvaluator, places: SyncPlaces, sigma: float, steps: int | None = None
    ) -> None:
        """`steps` bounds each climb."""
        self._evaluator, self._places, self._sigma, self._steps = evaluator, places, sigma, steps

    def greedy(self, bids: Iterable[int]) -> Choice:
        """The paper's: add the syncs that lower the expected cost; then, if need be, the risk."""
        add = self._places.with_one_more
        choice = self._climb(dict.fromkeys(bids, ()), add, self._negative_cost)
        return choice | self._climb(
            self._with_safety_between(choice, -np.inf, self._sigma), add, self._safety
        )

    def improved(self, choice: Choice) -> Choice:
        """Move, remove and add syncs, for the lowest cost that is safe enough."""
        hopeful = self._with_safety_between(choice, self._sigma - NEAR_MISS, np.inf)
        return choice | self._climb(hopeful, self._places.nearby, self._merit)

    def best_of(self, sets: Sequence[Syncs], choice: Choice) -> Choice:
        """For each bid, its own set or a better one of `sets`."""
        return self._climb(choice, lambda _: sets, self._merit, steps=1)

    def cells(self, choice: Choice) -> list[Cell]:
        evaluator, bids = self._evaluator, np.array(list(choice))
        rows, transient = evaluator.rows(choice.values()), evaluator.workload.size.transient
        costs, chances = evaluator.expected_costs(rows, bids), evaluator.chances_within(rows, bids)
        figures = zip(
            costs.tolist(), chances.tolist(), (evaluator.lateness(rows) == 0).tolist(), strict=True
        )
        return [
            Cell(transient, evaluator.traces.bids[bid], syncs, *each)
            for (bid, syncs), each in zip(choice.items(), figures, strict=True)
        ]

    def _climb(
        self,
        start: Choice,
        neighbours: Callable[[Syncs], Sequence[Syncs]],
        score: Callable[[Indices, Indices], Floats],
        steps: int | None = None,
    ) -> Choice:
        """`score` gets a column of rows, with the present set first, and a row of bids."""
        choice, climbing = dict(start), list(start)
        for _ in range(steps or self._steps or MAX_STEPS):
            groups: defaultdict[Syncs, list[int]] = defaultdict(list)
            for bid in climbing:
                groups[choice[bid]].append(bid)
            if not groups:
                break
            options = [[syncs, *neighbours(syncs)] for syncs in groups]
            rows, climbing = self._evaluator.rows(chain.from_iterable(options)), []
            for sets, bids in zip(options, groups.values(), strict=True):
                scores, rows = score(rows[: len(sets), None], np.array(bids)), rows[len(sets) :]
                good = scores >= scores.max(axis=0) - GAIN_FLOOR * abs(scores[0])
                for bid, best in zip(bids, good.argmax(axis=0).tolist(), strict=True):
                    if best:
                        choice[bid] = sets[best]
                        climbing.append(bid)
        return choice

    def _with_safety_between(self, choice: Choice, least: float, below: float) -> Choice:
        safety = self._safety(self._evaluator.rows(choice.values()), np.array(list(choice)))
        return {
            bid: choice[bid] for bid, s in zip(choice, safety, strict=True) if least <= s < below
        }

    def _negative_cost(self, rows: Indices, bids: Indices) -> Floats:
        return -self._evaluator.expected_costs(rows, bids)

    def _safety(self, rows: Indices, bids: Indices) -> Floats:
        """The chance of keeping the budget; or, below 0, how far the deadline can be missed."""
        lateness = self._evaluator.lateness(rows)
        return np.where(lateness > 0, -lateness, self._evaluator.chances_within(rows, bids))

    def _merit(self, rows: Indices, bids: Indices) -> Floats:
        """Any set that is safe enough beats any that is not."""
        costs, safety = self._evaluator.expected_costs(rows, bids), self._safety(rows, bids)
        return np.where(safety >= self._sigma, 2 + (costs[0] - costs) / (costs[0] + costs), safety)
