"""Price traces, drawn once and reduced to a hit time for each bid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cumulon.optimizer.billing import Billing
from cumulon.optimizer.markets.paths import Floats, PricePaths
from cumulon.optimizer.workload import Workload

STEPS_PER_RUN = 100


def time_edges(workloads: Sequence[Workload]) -> Floats:
    """Times that resolve any of the runs to 1%, and outlast the longest with all its syncs."""
    shortest = min(workload.unsynced_hours for workload in workloads)
    longest = max(workload.unsynced_hours + workload.sync_hours.sum() for workload in workloads)
    growth = 1 + 1 / STEPS_PER_RUN
    steps = math.ceil(math.log(longest / shortest, growth)) + 2
    early = np.linspace(0, shortest, STEPS_PER_RUN, endpoint=False)
    return np.append(early, shortest * growth ** np.arange(steps))


@dataclass(frozen=True, eq=False)
class Hits:
    """What one bid meets. A hit is dated at the start of its interval; none, at the last edge."""

    edge: NDArray[np.intp]
    """By trace."""
    spent: Floats
    """On one spot node until the hit, by trace."""
    share_at: Floats
    """Of the traces, by edge."""
    mean_spent: Floats
    """On one spot node that is kept until an edge or until its hit, by edge."""
    survivor_spent: Floats
    """The mean on a node that lasts until an edge, by edge; NaN if none does."""
    most_spent: Floats
    """On a node that lasts until an edge, by edge."""
    ranked: NDArray[np.complex128]
    """edge + spent * 1j, sorted: complex numbers sort by one part and then by the other."""
    hit_before: NDArray[np.intp]
    """The number of traces, by edge."""


class Traces:
    def __init__(self, paths: PricePaths, billing: Billing) -> None:
        self.billing = billing
        self.edges_hours = paths.edges_hours
        self.count = paths.mean.shape[1]
        self._spent = billing.spot_costs(paths)
        self._highest_yet = np.maximum.accumulate(paths.peak, axis=0)
        self._hits: dict[float, Hits] = {}

    def hits(self, bid: float) -> Hits:
        if bid not in self._hits:
            survived = self._highest_yet <= bid
            edge = survived.sum(axis=0)
            spent = self._spent[edge, np.arange(self.count)]
            counts = np.bincount(edge, minlength=len(self.edges_hours))
            survivors_spent = self._spent[1:] * survived
            totals, survivors = survivors_spent.sum(axis=1), survived.sum(axis=1)
            spent_by_the_hit = np.bincount(edge, spent, len(counts)).cumsum()[:-1]
            self._hits[bid] = Hits(
                edge=edge,
                spent=spent,
                share_at=counts / self.count,
                mean_spent=np.append(0, totals + spent_by_the_hit) / self.count,
                survivor_spent=np.append(0, totals / np.where(survivors, survivors, np.nan)),
                most_spent=np.append(0, survivors_spent.max(axis=1)),
                ranked=np.sort(edge + spent * 1j),
                hit_before=counts.cumsum() - counts,
            )
        return self._hits[bid]

    def spent_until(self, hours: float) -> Floats:
        """On one spot node that is not hit, by trace."""
        after = int(np.searchsorted(self.edges_hours, hours))
        start, end = self.edges_hours[after - 1 : after + 1]
        before: Floats = self._spent[after - 1]
        spent: Floats = before + (self._spent[after] - before) * ((hours - start) / (end - start))
        return spent
