"""Clusters of on-demand nodes of one machine type: their cost, and the size a deadline needs."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cumulon.optimizer.model.timing import build_workload, rough_seconds, time_layout
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.simulation.outcomes import Outcomes, even_deviations, on_demand_outcomes
from cumulon.optimizer.simulation.problem import Problem
from cumulon.plans.disks import MIB, USUAL_DISK_BYTES_PER_SECOND
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.physical.tilings import candidate_tilings
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.storage import never_held, require_room
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.grid import Tiling

DISK_SPEEDS = 4
SPARE_COUNTS = 4
"""Node counts tried past the least: even waves or whole billing units may make one cheaper."""
_DEVIATIONS = even_deviations(1000)
NEAR_CHEAPEST_RATIO = 1.1
GIVE_UP_RATIO, COUNT_RATIO = 1.3, 1.5
"""Counts grow by the second until the cost is the first times the cheapest."""


@dataclass(frozen=True, eq=False)
class OnDemand:
    machine: Machine
    workload: Workload
    cost: float
    outcomes: Outcomes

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
    def whole_hours(self) -> float:
        return self.workload.start_up_hours + self.hours

    @property
    def worst_hours(self) -> float:
        return float(self.workload.at_worst(np.array(self.hours)))

    @property
    def nodes_without_spills(self) -> int:
        workload, storage = self.workload, self.workload.storage
        needed_bytes = storage.peak_bytes if workload.uses_bucket else storage.mirrored_peak_bytes
        return math.ceil(needed_bytes / workload.tile_memory_bytes)

    def is_in_time(self, problem: Problem) -> bool:
        if problem.time_limit_hours:
            return self.outcomes.hours_p95 <= problem.time_limit_hours
        return self.worst_hours <= (problem.allowed_hours or math.inf)


def faster_disks(problem: Problem, option: OnDemand, speeds: int = DISK_SPEEDS) -> list[OnDemand]:
    """The same cluster with other disks, from the fastest down, if it may use them at all."""
    machine, storage, found = option.machine, option.workload.storage, []
    most_rate = machine.max_disk_bytes_per_second or 0
    may_spill = storage.peak_bytes / option.nodes > machine.memory_bytes / 4 or storage.spool_bytes
    if may_spill and most_rate > USUAL_DISK_BYTES_PER_SECOND:
        rates = np.geomspace(most_rate, USUAL_DISK_BYTES_PER_SECOND, DISK_SPEEDS)[:speeds]
        for rate in {MIB * round(rate / MIB) for rate in rates} - {machine.disk_bytes_per_second}:
            with suppress(TooLargeError):
                sizer = Sizer(problem, replace(machine, disk_bytes_per_second=rate), option.store)
                faster = sizer.roughly(option.nodes, option.workload.layout.tiling)
                found.append(sizer.with_room(faster))
    return found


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
        self._most_nodes = problem.most_nodes(machine)

    def roughly(self, nodes: int, tiling: Tiling | None = None) -> OnDemand:
        """From that tiling or else a few, and whether or not the disks suffice."""
        problem, splitter, size = self._problem, self._splitter, ClusterSize(nodes, 0)
        if nodes not in self._known:
            slots = splitter.slots(size)
            tilings = (
                [tiling] if tiling else candidate_tilings(problem.template, slots, problem.tile)
            )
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
        while (
            hours := self.roughly(nodes).worst_hours
        ) > deadline_hours and nodes < self._most_nodes:
            wanted = math.ceil(nodes * min(hours / deadline_hours, 4))
            late, nodes = nodes, min(max(wanted, nodes + 1 + nodes // 8), self._most_nodes)
        while hours <= deadline_hours and nodes - late > 1:
            middle = (late + nodes) // 2
            is_on_time = self.roughly(middle).worst_hours <= deadline_hours
            late, nodes = (late, middle) if is_on_time else (middle, nodes)
        counts = {
            *self._known,
            *range(nodes, nodes + SPARE_COUNTS + 1),
            *self._without_spills(nodes),
        }
        return [
            self.roughly(count) for count in sorted(counts) if least <= count <= self._most_nodes
        ]

    def near_cheapest(self) -> list[OnDemand]:
        """The counts tried on the way to the most that cost about as little as any."""
        nodes = least = self._fewest_that_store_it()
        in_memory = self._without_spills(least).stop
        while nodes <= self._most_nodes:
            option, cheapest = self.roughly(nodes), self._cheapest(least)
            if option.cost > GIVE_UP_RATIO * cheapest and nodes >= in_memory:
                break
            nodes = max(nodes + 1, round(COUNT_RATIO * nodes))
        most_cost = NEAR_CHEAPEST_RATIO * self._cheapest(least)
        near = max(n for n in self._known if n >= least and self._known[n].cost <= most_cost)
        dear = min((n for n in self._known if n > near), default=self._most_nodes + 1)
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
        nodes = self.roughly(least).nodes_without_spills
        helps = self.machine.disk_bytes_per_second and nodes > least
        return range(nodes, nodes + 2) if helps else range(0)

    def _fewest_that_store_it(self) -> int:
        nodes, node_bytes = 1, self.machine.store_bytes
        while nodes < self._most_nodes:
            storage = self.roughly(nodes).workload.storage
            needed_bytes = storage.peak_bytes if nodes == 1 else storage.mirrored_peak_bytes
            if needed_bytes <= nodes * node_bytes:
                break
            # Another count may have fewer partial sums, and so need less.
            nodes = min(max(nodes + 1, math.ceil(needed_bytes / node_bytes / 2)), self._most_nodes)
        return self.with_room(self.roughly(nodes)).nodes

    def _priced(self, workload: Workload) -> OnDemand:
        """At the mean bill, which is not that of the mean time if time is rounded up."""
        workload = self._problem.as_run(workload)
        deviations = _DEVIATIONS if workload.most_slowdown > 1 else np.zeros(1)
        outcomes = on_demand_outcomes(workload, self._problem.prices, deviations)
        return OnDemand(self.machine, workload, outcomes.expected_cost, outcomes)
