"""Clusters of on-demand nodes of one machine type: their cost, and the size a deadline needs."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from cumulon.optimizer.model.timing import build_workload, rough_seconds, time_layout
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.simulation.outcomes import on_demand_outcomes
from cumulon.optimizer.simulation.problem import MAX_NODES, Problem
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.storage import never_held, require_room

SPARE_COUNTS = 4
"""Node counts tried past the least: even waves or whole billing units may make one cheaper."""
QUANTILES = 1000
NEAR_CHEAPEST_RATIO = 1.1
GIVE_UP_RATIO, COUNT_RATIO = 1.3, 1.5
"""Counts grow by the second until the cost is the first times the cheapest."""


class OnDemand(NamedTuple):
    machine: Machine
    workload: Workload
    cost: float

    @property
    def nodes(self) -> int:
        return self.workload.size.primary

    @property
    def store(self) -> str:
        return self.workload.store

    @property
    def hours(self) -> float:
        return self.workload.unsynced_hours

    @property
    def worst_hours(self) -> float:
        return float(self.workload.at_worst(np.array(self.hours)))


def require_storage(workload: Workload, nodes: int, machine: Machine) -> None:
    """So many nodes must be able to hold all tiles."""
    layout, copies, streamed = workload.layout, nodes, workload.streamed
    if workload.uses_bucket:
        copies, streamed = 1, never_held(layout, streamed, machine, workload.size.nodes)
    require_room(layout, nodes * machine.store_bytes, copies, True, streamed)


class Sizer:
    """Its methods raise TooLargeError if a task does not fit in memory."""

    def __init__(self, problem: Problem, machine: Machine, store: str) -> None:
        self.machine, self._problem = machine, problem
        self._splitter = problem.splitter(machine, StorePolicy(store=store))
        self._known: dict[int, OnDemand] = {}

    def roughly(self, nodes: int) -> OnDemand:
        """From a few tilings, and whether or not the disks suffice."""
        problem, splitter, size = self._problem, self._splitter, ClusterSize(nodes, 0)
        if nodes not in self._known:
            tilings = candidate_tilings(problem.template, splitter.slots(size), problem.tile)
            options = splitter.options(tilings, size)
            timed = min(options, key=lambda timed: rough_seconds(splitter, timed, size))
            self._known[nodes] = self._priced(time_layout(splitter, timed, size))
        return self._known[nodes]

    def exactly(self, nodes: int) -> OnDemand:
        size = ClusterSize(nodes, 0)
        return self.with_room(
            self._priced(build_workload(self._splitter, size, self._problem.tile))
        )

    def with_room(self, option: OnDemand) -> OnDemand:
        require_storage(option.workload, option.nodes, self.machine)
        return option

    def around(self, deadline_hours: float) -> list[OnDemand]:
        """The counts tried on the way to the fewest that meet the deadline, and a few more."""
        least = self._fewest_that_store_it()
        late, nodes = least - 1, least
        while (hours := self.roughly(nodes).worst_hours) > deadline_hours and nodes < MAX_NODES:
            wanted = math.ceil(nodes * min(hours / deadline_hours, 4))
            late, nodes = nodes, min(max(wanted, nodes + 1 + nodes // 8), MAX_NODES)
        while hours <= deadline_hours and nodes - late > 1:
            middle = (late + nodes) // 2
            is_on_time = self.roughly(middle).worst_hours <= deadline_hours
            late, nodes = (late, middle) if is_on_time else (middle, nodes)
        counts = {
            *self._known,
            *range(nodes, nodes + SPARE_COUNTS + 1),
            *self._without_spills(nodes),
        }
        return [self.roughly(count) for count in sorted(counts) if least <= count <= MAX_NODES]

    def near_cheapest(self) -> list[OnDemand]:
        """The counts tried on the way to the most that cost about as little as any."""
        nodes = least = self._fewest_that_store_it()
        in_memory = self._without_spills(least).stop
        while nodes <= MAX_NODES:
            option, cheapest = self.roughly(nodes), self._cheapest(least)
            if option.cost > GIVE_UP_RATIO * cheapest and nodes >= in_memory:
                break
            nodes = max(nodes + 1, round(COUNT_RATIO * nodes))
        most_cost = NEAR_CHEAPEST_RATIO * self._cheapest(least)
        near = max(n for n in self._known if n >= least and self._known[n].cost <= most_cost)
        dear = min((n for n in self._known if n > near), default=MAX_NODES + 1)
        while dear - near > 1:
            middle = (near + dear) // 2
            near, dear = (
                (middle, dear) if self.roughly(middle).cost <= most_cost else (near, middle)
            )
        return [option for nodes, option in sorted(self._known.items()) if nodes >= least]

    def _cheapest(self, least: int) -> float:
        return min(option.cost for nodes, option in self._known.items() if nodes >= least)

    def _without_spills(self, least: int) -> range:
        """More nodes can cost less, once their memory holds the tiles."""
        needed_bytes = self.roughly(least).workload.storage.peak_bytes
        nodes = math.ceil(needed_bytes / self.machine.store_memory_bytes)
        helps = self.machine.disk_bytes_per_second and nodes > least
        return range(nodes, nodes + 2) if helps else range(0)

    def _fewest_that_store_it(self) -> int:
        nodes, node_bytes = 1, self.machine.store_bytes
        while nodes < MAX_NODES:
            storage = self.roughly(nodes).workload.storage
            needed_bytes = storage.peak_bytes if nodes == 1 else storage.mirrored_peak_bytes
            if needed_bytes <= nodes * node_bytes:
                break
            # Another count may have fewer partial sums, and so need less.
            nodes = min(max(nodes + 1, math.ceil(needed_bytes / node_bytes / 2)), MAX_NODES)
        return self.with_room(self.roughly(nodes)).nodes

    def _priced(self, workload: Workload) -> OnDemand:
        """At the mean bill, which is not that of the mean time if time is rounded up."""
        if self._problem.primary == 0:
            workload = replace(workload, start_up_hours=self._problem.start_up_hours)
        deviations = ndtri(
            (np.arange(QUANTILES) + 0.5) / QUANTILES if workload.time_spread else [0.5]
        )
        outcomes = on_demand_outcomes(workload, self._problem.prices, deviations)
        return OnDemand(self.machine, workload, outcomes.expected_cost)
