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
from cumulon.optimizer.simulation.traces import Traces
from cumulon.tiles.grid import Floats

MAX_BATCH = 512
"""Sets of syncs whose curves are worked out together."""


class _Table(NamedTuple):
    """A row for each set of syncs."""

    end: Indices
    """The first edge that a run without a hit does not pass."""
    end_share: Floats
    lateness: Floats
    """By what share the worst hit misses the deadline."""
    allowance: Floats
    """By edge: what a spot node may cost if the hit comes then. From `end` on, -1."""
    no_hit_allowance: Floats
    no_hit_overruns: Indices
    """By bid, or -1 until asked for."""
    costs: Floats
    """By bid."""
    chances: Floats
    """By bid, or NaN until asked for."""


class CurveEvaluator:
    """Bids are indices into those of the traces, and sets of syncs are rows."""

    def __init__(
        self, workload: Workload, traces: Traces, budget: float, deadline_hours: float = math.inf
    ) -> None:
        self.workload, self.traces = workload, traces
        self._budget, self._deadline_hours = budget, deadline_hours
        # Summed in another order, a run's length may pass the longest by rounding.
        count = traces.edges_hours.searchsorted(workload.longest_hours * (1 + 1e-9))
        self._edges, self._widths = traces.edges_hours[:count], np.diff(traces.edges_hours)[:count]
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
        rows, bids = np.broadcast_arrays(rows, bids)
        chances = self._table.chances
        unknown = np.isnan(chances[rows, bids])
        for at in range(0, np.count_nonzero(unknown), MAX_BATCH):
            pairs = rows[unknown][at : at + MAX_BATCH], bids[unknown][at : at + MAX_BATCH]
            chances[pairs] = (
                self._hit_within(*pairs) + self._no_hit_within(*pairs)
            ) / self.traces.count
        return chances[rows, bids]

    def _hit_within(self, rows: Indices, bids: Indices) -> Indices:
        hit_totals, width = self.traces.hit_totals, self._table.end[rows].max()
        allowance = self._table.allowance[rows, :width]
        all_within = allowance >= hit_totals.most_spent[bids, :width]
        counts: Indices = (all_within * hit_totals.hit_at[bids, :width]).sum(axis=1)
        # Only where the allowance divides an edge's traces must they be counted.
        pairs, edges = np.nonzero((allowance >= hit_totals.least_spent[bids, :width]) & ~all_within)
        bid = bids[pairs]
        below = hit_totals.ranked.searchsorted(
            self.traces.key(bid, edges, allowance[pairs, edges]), "right"
        )
        below -= bid * self.traces.count + hit_totals.hit_before[bid, edges]
        return counts + np.bincount(pairs, below, len(rows)).astype(np.intp)

    def _no_hit_within(self, rows: Indices, bids: Indices) -> Indices:
        traces, table = self.traces, self._table
        ends = table.end[rows]
        counts: Indices = traces.count - traces.hit_totals.hit_before[bids, ends]
        risky = traces.most_released[bids, ends] > table.no_hit_allowance[rows]
        if getattr(traces.prices.rule, "pays_bid", False):
            # All pay alike.
            (before, after), share = traces.released[[ends - 1, ends], 0], table.end_share[rows]
            spent = traces.scales[bids] * (before + (after - before) * share)
            return np.where(spent > table.no_hit_allowance[rows], 0, counts)
        for row in np.unique(rows[risky & (table.no_hit_overruns[rows, 0] < 0)]).tolist():
            table.no_hit_overruns[row] = self._no_hit_overruns(row)
        return counts - np.where(risky, table.no_hit_overruns[rows, bids], 0)

    def _no_hit_overruns(self, row: int) -> Indices:
        """By bid: the runs without a hit that cost too much."""
        traces, end, allowance = (
            self.traces,
            self._table.end[row],
            self._table.no_hit_allowance[row],
        )
        levels, (before, after) = traces.levels[end], traces.released[end - 1 : end + 1]
        costly = np.flatnonzero((after > allowance) & (levels < len(traces.bids)))
        spent = before[costly] + (after[costly] - before[costly]) * self._table.end_share[row]
        return np.bincount(levels[costly[spent > allowance]], None, len(traces.bids)).cumsum()

    def _tabulate(self, sync_sets: list[Syncs]) -> _Table:
        workload, traces, edges = self.workload, self.traces, self._edges
        timetable = make_timetable(workload, workload.synced(sync_sets))
        end, end_share = traces.bracket(timetable.finish)
        is_hit = np.arange(len(edges)) < end[:, None]
        sets, hit_edges = np.nonzero(is_hit)
        # The last column is the run without a hit.
        hours = np.repeat(timetable.finish[:, None], len(edges) + 1, axis=1)
        hours[sets, hit_edges] = edges[hit_edges] + hours_left(
            workload, timetable, sets, edges[hit_edges]
        )
        hours += workload.delay_hours
        # The search is only fast enough with the market's charges totalled over all traces, so this
        # bill has everything but those.
        spot_hours = np.minimum(np.append(edges, np.inf), timetable.finish[:, None])
        known_cost = one_bid_bill(workload, traces, timetable.synced, hours.T, spot_hours.T).total.T

        hit_totals, nodes = traces.hit_totals, workload.size.transient
        totals = (known_cost[:, :-1] - known_cost[:, -1:]) @ hit_totals.hit_at[:, : len(edges)].T
        earlier, now = (
            hit_totals.spent_by_them_an_edge_earlier[:, end],
            hit_totals.spent_by_survivors[:, end],
        )
        spent = hit_totals.spent_by_those_hit_before[:, end] + earlier + (now - earlier) * end_share
        costs = known_cost[:, -1:] + (totals + nodes * spent.T) / traces.count
        # A hit late in an interval leaves no more work than one at its start, but comes later.
        latest = np.maximum((hours[:, :-1] + is_hit * self._widths).max(axis=1), hours[:, -1])
        allowance = (self._budget - known_cost) / nodes
        return _Table(
            end=end,
            end_share=end_share,
            lateness=np.maximum(workload.at_worst(latest) / self._deadline_hours - 1, 0),
            allowance=np.where(is_hit, allowance[:, :-1], -1),
            no_hit_allowance=allowance[:, -1],
            no_hit_overruns=np.full(costs.shape, -1),
            costs=costs,
            chances=np.full(costs.shape, np.nan),
        )
