"""Prices one cluster's plans. For a set of syncs, a run's length is one curve over hit time, which
all bids share."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.optimizer.model.recovery import hours_left, make_timetable
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.simulation.outcomes import one_bid_bill
from cumulon.optimizer.simulation.spending import spending_of
from cumulon.optimizer.simulation.traces import Traces
from cumulon.tiles.grid import Floats

MAX_BATCH = 512
"""Sets of syncs whose curves are worked out together."""


class _Table(NamedTuple):
    """A row for each set of syncs."""

    lateness: Floats
    """By what share the worst hit misses the deadline."""
    costs: Floats
    chances: Floats
    """Both by bid."""


class CurveEvaluator:
    """Bids are indices into those of the traces, and sets of syncs are rows."""

    def __init__(
        self, workload: Workload, traces: Traces, budget: float, deadline_hours: float = math.inf
    ) -> None:
        self.workload, self.traces = workload, traces
        self._budget, self._deadline_hours = budget, deadline_hours
        self._widths = np.diff(traces.edges_hours)
        self._hits_by_edge = traces.hit_totals.hit_at.T.astype(float, order="C")
        self._hits, self._survivors = spending_of(traces)
        self._rows: dict[Syncs, int] = {(): 0}
        self._table = self._tabulate([()])

    def rows(self, sync_sets: Iterable[Syncs]) -> Indices:
        known, first_new = self._rows, len(self._rows)
        rows = np.array([known.setdefault(syncs, len(known)) for syncs in sync_sets], np.intp)
        if new := list(known)[first_new:]:
            batches = (
                self._tabulate(new[at : at + MAX_BATCH]) for at in range(0, len(new), MAX_BATCH)
            )
            self._table = _Table(*map(np.concat, zip(self._table, *batches, strict=True)))
        return rows

    def expected_costs(self, rows: Indices, bids: Indices) -> Floats:
        """Of each pair. The two arrays broadcast."""
        return self._table.costs[rows, bids]

    def lateness(self, rows: Indices) -> Floats:
        return self._table.lateness[rows]

    def chances_within(self, rows: Indices, bids: Indices) -> Floats:
        """Of keeping the budget, for each pair."""
        return self._table.chances[rows, bids]

    def _tabulate(self, sync_sets: list[Syncs]) -> _Table:
        workload, traces = self.workload, self.traces
        timetable = make_timetable(workload, workload.synced(sync_sets))
        end, end_share = traces.bracket(timetable.finish)
        edges, widths = traces.edges_hours[: end.max()], self._widths[: end.max()]
        is_hit = np.arange(len(edges)) < end[:, None]
        sets = np.arange(len(end)).repeat(end)
        hit_hours = np.broadcast_to(edges, is_hit.shape)[is_hit]
        # The last column is the run without a hit.
        hours = np.repeat(timetable.finish[:, None], len(edges) + 1, axis=1)
        hours[:, :-1][is_hit] = hit_hours + hours_left(workload, timetable, sets, hit_hours)
        hours += workload.delay_hours
        # The search is only fast enough with the market's charges totalled over all traces, so this
        # bill has everything but those.
        spot_hours = np.minimum(np.append(edges, np.inf), timetable.finish[:, None])
        known_cost = one_bid_bill(workload, traces, timetable.synced, hours.T, spot_hours.T).total.T

        hit_totals, nodes = traces.hit_totals, workload.size.transient
        totals = (known_cost[:, :-1] - known_cost[:, -1:]) @ self._hits_by_edge[: len(edges)]
        earlier, now = (
            hit_totals.spent_by_them_an_edge_earlier[:, end],
            hit_totals.spent_by_survivors[:, end],
        )
        spent = hit_totals.spent_by_those_hit_before[:, end] + earlier + (now - earlier) * end_share
        costs = known_cost[:, -1:] + (totals + nodes * spent.T) / traces.count
        # A hit late in an interval leaves no more work than one at its start, but comes later.
        latest = np.maximum((hours[:, :-1] + is_hit * widths).max(axis=1), hours[:, -1])
        lateness = np.maximum(workload.at_worst(latest) / self._deadline_hours - 1, 0)
        # What one spot node may cost.
        allowances = (self._budget - known_cost) / nodes
        within = self._hits.within(np.where(is_hit, allowances[:, :-1], -np.inf).T)
        within += self._survivors.within(end, end_share, allowances[:, -1])
        return _Table(lateness, costs, within / traces.count)
