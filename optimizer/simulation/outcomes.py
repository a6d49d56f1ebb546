"""Simulates one plan trace by trace. Unlike the search, this lets a run's speed vary."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.optimizer.model.recovery import Timetable, hours_left, make_timetable
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.simulation.traces import Traces
from cumulon.optimizer.usage import Bill, NodeTime, PriceList, make_bill
from cumulon.tiles.grid import Floats, Mask

TAIL_SHARE = 0.05
BUDGET_SLACK = 1 + 1e-9
"""A bill that equals the budget is within it, however the sums round."""


class Outcomes(NamedTuple):
    """By trace. Hours count from when the first nodes can work."""

    cost: Floats
    bill: Bill[Floats]
    """The items of `cost`."""
    hours: Floats
    was_hit: Mask
    hit_hours: Floats
    """When spot nodes were first lost, or else released."""
    hits: Floats
    used_reserve: Mask

    @property
    def expected_cost(self) -> float:
        return float(self.cost.mean())

    @property
    def cost_error(self) -> float:
        """The standard error of `expected_cost`."""
        return float(self.cost.std() / math.sqrt(len(self.cost)))

    @property
    def cost_p95(self) -> float:
        return float(np.quantile(self.cost, 1 - TAIL_SHARE))

    @property
    def cost_worst_5(self) -> float:
        """The mean of the costliest 5% of runs."""
        return float(np.sort(self.cost)[-math.ceil(TAIL_SHARE * len(self.cost)) :].mean())

    @property
    def hours_p95(self) -> float:
        return float(np.quantile(self.hours, 1 - TAIL_SHARE))

    def chance_within(self, budget: float) -> float:
        return float(np.mean(self.cost <= budget * BUDGET_SLACK))

    def misses(self, deadline_hours: float | None) -> int:
        return int((self.hours > (deadline_hours or math.inf) * BUDGET_SLACK).sum())


def on_demand_outcomes(workload: Workload, prices: PriceList, deviations: Floats) -> Outcomes:
    """Runs without spot nodes, one for each standard normal draw of their speed."""
    hours = workload.unsynced_hours * workload.slowdowns(deviations)
    bucket = workload.bucket_use(workload.synced([()]), hours)
    bill = make_bill(workload.usage(hours, [], bucket), prices)
    nothing, never = np.zeros(len(hours)), np.zeros(len(hours), bool)
    return Outcomes(bill.total, bill, hours, never, hours, nothing, never)


def likely_range(values: Floats) -> tuple[float, float]:
    """The 5th and the 95th percentile."""
    low, high = np.quantile(values, [TAIL_SHARE, 1 - TAIL_SHARE]).tolist()
    return low, high


def mean_price(cost: Floats, hours: Floats) -> Floats:
    """0 where no time was used."""
    return cost / np.maximum(hours, 1e-300)


def one_bid_bill(
    workload: Workload,
    traces: Traces,
    synced: Mask,
    hours: Floats,
    spot_hours: Floats,
    spot_price: Floats | float = 0.0,
) -> Bill[Floats]:
    """The spot nodes' start-up comes before their `spot_hours`, at the opening price."""
    spot = workload.pools().spot
    times = [NodeTime(spot, spot_hours, spot_price)]
    if workload.start_up_hours:
        times.append(NodeTime(spot, np.array(workload.start_up_hours), traces.opening_price))
    return make_bill(
        workload.usage(hours, times, workload.bucket_use(synced, hours)), traces.prices
    )


@lru_cache(8)
def even_deviations(count: int) -> Floats:
    """Standard normal values at evenly spaced quantiles, whose mean has no noise."""
    # SciPy's inverse takes longer to import than this takes to run.
    deviations = np.array(list(map(NormalDist().inv_cdf, (np.arange(count) + 0.5) / count)))
    deviations.flags.writeable = False
    return deviations


class OneBidSimulator:
    """Simulates plans that bid once. All meet the same prices and the same random speeds."""

    def __init__(self, traces: Traces, rng: np.random.Generator | None = None) -> None:
        """Without `rng`, speeds and hit times are as the search takes them."""
        self.traces = traces
        count = traces.count
        self._deviations = np.asarray(rng.standard_normal(count) if rng else np.zeros(count))
        self._instants = np.asarray(rng.random(count) if rng else np.zeros(count))

    def alone(self, workload: Workload) -> Outcomes:
        return on_demand_outcomes(workload, self.traces.prices, self._deviations)

    def play(self, workload: Workload, bid: float, syncs: Syncs) -> Outcomes:
        traces, at = self.traces, self.traces.bids.index(bid)
        timetable = make_timetable(workload, workload.synced([syncs]))
        slowdowns = workload.slowdowns(self._deviations)
        hit_hours, spent = self._hits(at)
        hours = timetable.finish * slowdowns
        was_hit = hit_hours < hours
        hit_hours = np.minimum(hit_hours, hours)
        end, share = traces.bracket(hours)
        before, after = (traces.released[edge, np.arange(traces.count)] for edge in (end - 1, end))
        spent = np.where(was_hit, spent, traces.scales[at] * (before + (after - before) * share))

        progress_hours = (hit_hours / slowdowns)[was_hit]
        left = hours_left(
            workload, timetable, np.zeros(len(progress_hours), np.intp), progress_hours
        )
        hours[was_hit] = hit_hours[was_hit] + slowdowns[was_hit] * left
        hours += workload.delay_hours
        bill = self._bill(workload, timetable, hours, hit_hours, spent)
        hit_hours += workload.delay_hours
        hits, never = was_hit.astype(float), np.zeros_like(was_hit)
        return Outcomes(bill.total, bill, hours, was_hit, hit_hours, hits, never)

    def cost_by_hit_time(
        self, workload: Workload, bid: float, syncs: Syncs
    ) -> tuple[Floats, Floats]:
        """Hit times, however unlikely, and the cost of a hit then at the mean price so far."""
        traces, at = self.traces, self.traces.bids.index(bid)
        timetable = make_timetable(workload, workload.synced([syncs]))
        times = traces.edges_hours[traces.edges_hours < timetable.finish]
        lasting = traces.levels[: len(times)] <= at
        counts = lasting.sum(axis=1)
        spent = np.einsum("et,et->e", traces.reclaimed[: len(times)], lasting) * traces.scales[at]
        hours = times + hours_left(workload, timetable, np.zeros(len(times), np.intp), times)
        spent /= np.where(counts, counts, np.nan)
        bill = self._bill(workload, timetable, workload.delay_hours + hours, times, spent)
        return workload.delay_hours + times, bill.total

    def _bill(
        self,
        workload: Workload,
        timetable: Timetable,
        hours: Floats,
        spot_hours: Floats,
        spent: Floats,
    ) -> Bill[Floats]:
        """`spent` is what the market charged for one spot node."""
        price = mean_price(spent, spot_hours)
        return one_bid_bill(workload, self.traces, timetable.synced, hours, spot_hours, price)

    def _hits(self, bid: int) -> tuple[Floats, Floats]:
        """Times and costs. Within its interval, a hit comes at a random instant, and until then
        the price is that of the interval before: its own holds the spike."""
        traces, every = self.traces, np.arange(self.traces.count)
        edge, spent = traces.hits(bid)
        edges = traces.edges_hours
        before: Indices = np.maximum(edge - 1, 0)
        after: Indices = np.minimum(edge + 1, len(edges) - 1)
        # At edge 0 the price may be above the bid from the start.
        share = self._instants * (edge > 0)
        hours = share * (edges[after] - edges[edge])
        earlier, now, later = (traces.reclaimed[e, every] for e in (before, edge, after))
        rate = (now - earlier) / np.maximum(edges[edge] - edges[before], 1e-300)
        extra = np.minimum(rate * hours, share * (later - now))
        return edges[edge] + hours, spent + traces.scales[bid] * extra
