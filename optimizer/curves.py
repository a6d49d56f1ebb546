"""Prices one cluster's plans. For a set of syncs, a run's length is one curve over hit time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.paths import Floats
from cumulon.optimizer.recovery import hours_left, make_timetable
from cumulon.optimizer.traces import Traces
from cumulon.optimizer.workload import Workload
from cumulon.tiles.grid import Mask

Syncs = tuple[int, ...]
"""Job numbers from 1, rising."""


class Outcomes(NamedTuple):
    """Of one plan, by trace."""

    cost: Floats
    hours: Floats
    was_hit: Mask
    hit_hours: Floats
    """When the spot nodes were lost or released."""


class _Curves(NamedTuple):
    """By set of syncs, and by edge of the hit. The last edge stands for all later ones."""

    finish_hours: Floats
    total_hours: Floats
    primary_cost: Floats
    is_hit: Mask


class CurveEvaluator:
    def __init__(self, workload: Workload, traces: Traces, on_demand_price: float) -> None:
        self._workload, self._traces, self._price = workload, traces, on_demand_price
        self._nodes = workload.size.transient
        self._known: dict[tuple[Syncs, ...], _Curves] = {}

    def expected_costs(self, bid: float, sync_sets: Sequence[Syncs]) -> Floats:
        curves, hits = self._curves(sync_sets), self._traces.hits(bid)
        last = curves.is_hit.shape[1] - 1
        primary = curves.primary_cost[:, :last] @ hits.share_at[:last]
        primary += curves.primary_cost[:, last] * hits.share_at[last:].sum()
        spent = np.interp(curves.finish_hours, self._traces.edges_hours, hits.mean_spent)
        costs: Floats = primary + self._nodes * spent
        return costs

    def chances_within(self, budget: float, bid: float, sync_sets: Sequence[Syncs]) -> Floats:
        traces = self._traces
        curves, hits = self._curves(sync_sets), traces.hits(bid)
        allowance = (budget - curves.primary_cost) / self._nodes
        edges = np.arange(allowance.shape[1])
        within = np.searchsorted(hits.ranked, edges + allowance * 1j, side="right")
        counts = ((within - hits.hit_before[edges]) * curves.is_hit).sum(axis=1)
        for row, end in enumerate(curves.is_hit.sum(axis=1)):
            if hits.most_spent[end] <= allowance[row, -1]:
                counts[row] += traces.count - hits.hit_before[end]
            else:
                cheap = traces.spent_until(curves.finish_hours[row]) <= allowance[row, -1]
                counts[row] += np.count_nonzero(cheap & (hits.edge >= end))
        chances: Floats = counts / traces.count
        return chances

    def outcomes(self, bid: float, syncs: Syncs) -> Outcomes:
        curves, hits = self._curves([syncs]), self._traces.hits(bid)
        edge = np.minimum(hits.edge, curves.is_hit.shape[1] - 1)
        was_hit, finish = curves.is_hit[0, edge], curves.finish_hours[0]
        spent = np.where(was_hit, hits.spent, self._traces.spent_until(finish))
        return Outcomes(
            cost=curves.primary_cost[0, edge] + self._nodes * spent,
            hours=curves.total_hours[0, edge],
            was_hit=was_hit,
            hit_hours=np.minimum(self._traces.edges_hours[edge], finish),
        )

    def cost_by_hit_time(self, bid: float, syncs: Syncs) -> tuple[Floats, Floats]:
        """Hit times, however unlikely, and the cost of a hit then at the mean price so far."""
        curves, hits = self._curves([syncs]), self._traces.hits(bid)
        during = np.flatnonzero(curves.is_hit[0])
        costs = curves.primary_cost[0, during] + self._nodes * hits.survivor_spent[during]
        return self._traces.edges_hours[during], costs

    def _curves(self, sync_sets: Sequence[Syncs]) -> _Curves:
        key = tuple(sync_sets)
        if key not in self._known:
            workload, edges = self._workload, self._traces.edges_hours
            timetable = make_timetable(workload, workload.synced(key))
            finish = timetable.finish[:, None]
            hit_hours = edges[: np.searchsorted(edges, finish.max()) + 1]
            is_hit = hit_hours < finish
            hours = np.where(is_hit, hit_hours + hours_left(workload, timetable, hit_hours), finish)
            cost = workload.size.primary * self._traces.billing.on_demand_cost(self._price, hours)
            self._known[key] = _Curves(timetable.finish, hours, cost, is_hit)
        return self._known[key]
