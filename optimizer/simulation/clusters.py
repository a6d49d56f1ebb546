"""Workloads for one set of primary nodes, with any number of spot nodes."""

import math
from contextlib import suppress
from functools import lru_cache

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.model.recovery import latest_finish_hours
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.timing import build_workload, retimed
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.simulation.problem import MAX_NODES, Problem
from cumulon.optimizer.simulation.sizing import OnDemand
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.plans.time_model.storage import live_bytes, require_room
from cumulon.tiles.errors import TooLargeError

RESERVE_RATIO = 2
"""With the reserve, a cluster is just over this many times the baseline's size. The same work costs
about the same on it, and it leaves half the time as slack."""


class Clusters:
    def __init__(self, problem: Problem, alone: OnDemand, baseline_nodes: int = 0) -> None:
        self.alone, self._problem = alone, problem
        self.transient_machine = problem.transient_machine_for(alone.machine)
        self.splitter = Splitter(
            problem.template, alone.machine, False, self.transient_machine, problem.policy
        )
        self.reserve = 0
        if problem.deadline_hours and not problem.one_bid:
            lacking = max(RESERVE_RATIO * (baseline_nodes or alone.nodes) + 1 - alone.nodes, 1)
            ratio = alone.machine.flops_per_second / self.transient_machine.flops_per_second
            self.reserve = min(math.ceil(lacking * ratio), MAX_NODES)
        self._known: dict[int, Workload | None] = {}
        self.work_profile = lru_cache(256)(self._work_profile)
        self._retimed = lru_cache(64)(
            lambda workload, count: retimed(self.splitter, workload, count)
        )

    def __getitem__(self, transient: int) -> Workload | None:
        """None if its tasks or its tiles would not fit."""
        if transient not in self._known:
            self._known[transient] = None
            with suppress(TooLargeError):
                self._known[transient] = self._build(transient)
        return self._known[transient]

    def latest_finish_hours(self, workload: Workload, syncs: Syncs) -> float:
        """The earliest deadline that holds whatever the market does."""
        if not (self.reserve and workload.size.transient):
            return latest_finish_hours(workload, syncs)
        costs = self.work_profile(workload, syncs).mode_costs
        needed = costs.hours_needed(np.array(costs.work_hours), costs.changeover_hours)
        return workload.delay_hours + float(needed)

    def _build(self, transient: int) -> Workload | None:
        primary, their_tiling = self.alone.nodes, self.alone.workload.layout.tiling
        size = ClusterSize(primary, transient)
        workload = build_workload(self.splitter, size, self._problem.tile, their_tiling)
        require_room(workload.layout, primary * self.alone.machine.store_bytes, primary, True)
        held_bytes = (1 - self.splitter.primary_share(size)) * live_bytes(workload.layout)
        fits = held_bytes <= transient * self.transient_machine.store_bytes
        return workload.no_faster_alone_than(self.alone.hours) if fits else None

    def _work_profile(self, workload: Workload, syncs: Syncs) -> WorkProfile:
        boot_hours = Traits.of(self._problem.market).boot_hours
        return WorkProfile.of(
            self.splitter,
            workload,
            syncs,
            self.reserve,
            boot_hours,
            self._problem.prices,
            self._problem.has_capacity,
            lambda count: self._retimed(workload, count),
        )
