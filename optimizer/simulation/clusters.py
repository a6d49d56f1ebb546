"""Workloads for one store and one set of primary nodes, with any number of spot nodes."""

import math
from contextlib import suppress
from functools import lru_cache

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.model.recovery import latest_finish_hours
from cumulon.optimizer.model.syncs import Syncs
from cumulon.optimizer.model.timing import build_workload, retimed
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.sizing import OnDemand, require_storage
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.plans.resources import ClusterPools, ClusterSize
from cumulon.tiles.errors import TooLargeError

RESERVE_RATIO = 2
"""With the reserve, a cluster is just over this many times the baseline's size. The same work costs
about the same on it, and it leaves half the time as slack."""
MIN_RESERVE_SPEEDUP = 1.1
"""If that many are not so many times as fast as the baseline's count, the reserve is that count."""


class Clusters:
    def __init__(
        self, problem: Problem, alone: OnDemand, baseline_nodes: int = 0, has_primaries: bool = True
    ) -> None:
        """`alone` is the primary nodes or, without any, the baseline."""
        self.alone, self._problem = alone, problem
        self.primary = alone.nodes if has_primaries else 0
        self.transient_machine = problem.transient_machine_for(alone.machine)
        self.store = alone.store if has_primaries else "bucket"
        policy = problem.policy_for(self.store)
        self.machine = alone.machine if has_primaries else self.transient_machine
        self.splitter = problem.splitter(self.machine, policy, self.transient_machine)
        steady = ClusterPools.of([self.machine], ClusterSize(self.primary, 1)).steady
        self._most_reserve = problem.most_reserve(self.transient_machine, steady)
        can_finish = self.primary or self._most_reserve
        self.most_transient = problem.most_nodes(self.transient_machine, True) if can_finish else 0
        self._reserve = 0
        if problem.deadline_hours and not problem.one_bid:
            lacking = max(RESERVE_RATIO * (baseline_nodes or alone.nodes) + 1 - self.primary, 1)
            self._reserve = self._as_fast_as(lacking)
        self._known: dict[int, Workload | None] = {}
        if self._reserve and not self.primary:
            self._reserve = self._worth_its_price(self._reserve, self._as_fast_as(alone.nodes))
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
        if not (self._reserve and workload.size.transient):
            return latest_finish_hours(workload, syncs)
        costs = self.work_profile(workload, syncs).mode_costs
        needed = costs.hours_needed(np.array(costs.work_hours), costs.changeover_hours)
        return workload.delay_hours + float(needed)

    def is_in_time(self, workload: Workload, syncs: Syncs, outcomes: Outcomes) -> bool:
        """For the deadline or the time limit, if there is one."""
        if deadline := self._problem.allowed_hours:
            is_sure = self.latest_finish_hours(workload, syncs) <= deadline
            return is_sure and not outcomes.misses(deadline)
        limit = self._problem.time_limit_hours
        return limit is None or outcomes.hours_p95 <= limit

    def as_launched(self, workload: Workload) -> Workload:
        if self.primary:
            workload = workload.no_faster_alone_than(self.alone.hours)
        return self._problem.as_run(workload)

    def _reserve_for(self, transient: int) -> int:
        """For a time limit, no more than the baseline has: more would cost more than the budget."""
        if self.primary or self._problem.deadline_hours:
            return self._reserve
        return min(transient, self._as_fast_as(self.alone.nodes))

    def _worth_its_price(self, larger: int, smaller: int) -> int:
        """Work that the network holds back gains nothing from a larger reserve."""
        many, few = self[larger], self[smaller]
        is_in_vain = many and few and few.unsynced_hours < MIN_RESERVE_SPEEDUP * many.unsynced_hours
        return smaller if is_in_vain else larger

    def _as_fast_as(self, primary_nodes: int) -> int:
        ratio = self.alone.machine.flops_per_second / self.transient_machine.flops_per_second
        return min(math.ceil(primary_nodes * ratio), self._most_reserve)

    def _build(self, transient: int) -> Workload | None:
        size, their_tiling = ClusterSize(self.primary, transient), self.alone.workload.layout.tiling
        workload = build_workload(self.splitter, size, self._problem.tile, their_tiling)
        if self.primary:
            require_storage(workload, self.primary, self.alone.machine)
        held_bytes = (1 - self.splitter.primary_share(size)) * workload.storage.peak_bytes
        holders = transient if self.primary else min(transient, self._reserve_for(transient))
        fits = held_bytes <= holders * self.transient_machine.store_bytes
        return self.as_launched(workload) if fits else None

    def _work_profile(self, workload: Workload, syncs: Syncs) -> WorkProfile:
        boot_hours = Traits.of(self._problem.market).boot_hours
        return WorkProfile.of(
            self.splitter,
            workload,
            syncs,
            self._reserve_for(workload.size.transient),
            boot_hours,
            self._problem.prices,
            self._problem.has_capacity,
            lambda count: self._retimed(workload, count),
        )
