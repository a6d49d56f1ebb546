"""Counts the traces in which a spot node costs no more than an allowance, for all bids at once.

A search asks this for tens of thousands of plans, so the traces are sorted and tallied beforehand.
"""

from weakref import WeakKeyDictionary, proxy

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.optimizer.simulation.traces import Traces
from cumulon.tiles.grid import Floats

BLOCK_TRACES = 32
_NEVER_WITHIN = 1e300


class HitSpending:
    """Of the traces that are hit."""

    def __init__(self, traces: Traces) -> None:
        bids, edges = len(traces.bids), np.arange(len(traces.edges_hours))
        self._most = float(traces.reclaimed.max() * traces.scales.max()) or 1.0
        keys = [np.sort(self._key(*traces.hits(bid))) for bid in range(bids)]
        # Each edge begins with a key that no trace has.
        firsts = self._key(edges, np.array(-self._most))
        self._keys = np.unique(np.concat([firsts, *keys]))
        first_of_edge = self._keys.searchsorted(firsts).repeat(
            np.diff(self._keys.searchsorted(firsts), append=len(self._keys))
        )
        counts = np.empty((bids, len(self._keys)), np.min_scalar_type(traces.count))
        for bid, theirs in enumerate(keys):
            so_far = np.bincount(self._keys.searchsorted(theirs), None, len(self._keys)).cumsum()
            counts[bid] = so_far - so_far[first_of_edge]
        self._counts = counts.T.copy()
        """By key and bid: the traces that are hit at its edge, and cost no more than it."""

    def within(self, allowances: Floats) -> Indices:
        """By plan and bid, from an allowance for each edge and plan."""
        allowances = np.minimum(np.maximum(allowances, -self._most), self._most)
        keys = self._key(np.arange(len(allowances))[:, None], allowances)
        counts = self._counts.take(self._keys[1:].searchsorted(keys, "right"), axis=0)
        return np.asarray(counts.sum(axis=0, dtype=counts.dtype), np.intp)

    def _key(self, edge: Indices, spent: Floats) -> Floats:
        """Sorts by edge, then by cost."""
        return edge + spent / (4 * self._most)


class SurvivorSpending:
    """Of the traces that last to a run's end.

    At each edge they are sorted by cost and tallied in blocks. Only the blocks that an allowance
    divides are looked into.
    """

    def __init__(self, traces: Traces) -> None:
        self._traces, self._bids = traces, len(traces.bids)
        edges, blocks = len(traces.edges_hours), -(-traces.count // BLOCK_TRACES)
        self._is_sorted = np.zeros(edges, bool)
        self._before, self._rise = np.empty((2, edges, blocks, BLOCK_TRACES))
        self._levels = np.empty(self._before.shape, traces.levels.dtype)
        self._most_so_far, self._least_from = np.empty((2, edges, blocks))
        self._counts = np.zeros((edges, blocks + 1, self._bids), np.min_scalar_type(traces.count))
        """By edge, block and bid: the survivors in earlier blocks."""

    def within(self, ends: Indices, end_shares: Floats, allowances: Floats) -> Indices:
        """By plan and bid. A plan's run ends that share of the way from the edge before its end."""
        traces, bids = self._traces, self._bids
        if getattr(traces.prices.rule, "pays_bid", False):
            # All pay alike.
            before, after = traces.released[[ends - 1, ends], 0]
            spent = np.outer(before + (after - before) * end_shares, traces.scales)
            survivors = traces.count - traces.hit_totals.hit_before[:, ends].T
            return np.where(spent > allowances[:, None], 0, survivors)
        for edge in set(ends[~self._is_sorted[ends]].tolist()):
            self._sort(edge)
        is_within = self._most_so_far[ends] <= allowances[:, None]
        plans, blocks = ((self._least_from[ends] <= allowances[:, None]) & ~is_within).nonzero()
        divided = ends[plans], blocks
        spent = self._before[divided] + self._rise[divided] * end_shares[plans, None]
        cells = self._levels[divided] + (bids + 1) * plans[:, None]
        found = np.bincount(cells[spent <= allowances[plans, None]], None, (bids + 1) * len(ends))
        counts: Indices = found.reshape(len(ends), -1)[:, :bids].cumsum(axis=1)
        counts += self._counts[ends, is_within.sum(axis=1)]
        return counts

    def _sort(self, edge: int) -> None:
        traces, bids, shape = self._traces, self._bids, self._before.shape[1:]
        survivors = np.flatnonzero(traces.levels[edge] < bids)
        order = survivors[traces.released[edge, survivors].argsort()]
        before, after = np.full((2, *shape), _NEVER_WITHIN)
        levels = np.full(shape, bids)
        before.flat[: len(order)], after.flat[: len(order)] = traces.released[
            edge - 1 : edge + 1, order
        ]
        levels.flat[: len(order)] = traces.levels[edge, order]
        self._before[edge], self._rise[edge], self._levels[edge] = before, after - before, levels
        self._most_so_far[edge] = np.maximum.accumulate(np.maximum(before, after).max(axis=1))
        least = np.minimum(before, after).min(axis=1)
        self._least_from[edge] = np.minimum.accumulate(least[::-1])[::-1]
        cells = levels + (bids + 1) * np.arange(len(levels))[:, None]
        tally = np.bincount(cells.ravel(), None, (bids + 1) * len(levels)).reshape(len(levels), -1)
        self._counts[edge, 1:] = tally[:, :bids].cumsum(axis=1).cumsum(axis=0)
        self._is_sorted[edge] = True


_KNOWN: WeakKeyDictionary[Traces, tuple[HitSpending, SurvivorSpending]] = WeakKeyDictionary()


def spending_of(traces: Traces) -> tuple[HitSpending, SurvivorSpending]:
    if traces not in _KNOWN:
        _KNOWN[traces] = HitSpending(traces), SurvivorSpending(proxy(traces))
    return _KNOWN[traces]
