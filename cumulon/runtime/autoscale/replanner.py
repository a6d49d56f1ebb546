"""Compares a rented run's tasks and iterations with its plan, and plans the rest again if they are
far apart."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cumulon.optimizer.model.bucket import save_seconds
from cumulon.optimizer.model.error import MODEL_ERRORS
from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.model.timing import time_layout
from cumulon.optimizer.search.replan import Choice, Replanned, Situation, replan
from cumulon.optimizer.simulation.problem import MAX_NODES, NO_TIME_HOURS
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.optimizer.usage import forecast_prices
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.overruns import expected_iterations, with_iterations
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.plan import Plan
from cumulon.plans.provisioning import AvailabilityHazards, Provisioning
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.autoscale.backlog import Backlog, backlog_of
from cumulon.runtime.autoscale.saved_profile import save_measured
from cumulon.runtime.autoscale.speed_check import LINKS, Correction, measure, measured_share
from cumulon.runtime.cluster import Rented
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.task_times import Setting, TaskTimes, TaskTotals
from cumulon.tiles.errors import warn
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import SECONDS_PER_HOUR, format_count, format_dollars, format_hours

FAR_OFF_RATIO = 1.25
MORE_EVIDENCE_RATIO = 1.2
"""The tasks are compared again once they have taken so many times as long together."""
LONGER_LOOPS_RATIO = 1.1
"""Further iterations are worth a new plan if they make the whole run so many times as long."""
RISK_WORTH_TELLING = 0.1
NO_LOSSES = AvailabilityHazards((0.0, 1.0), (1e-6, 1e-6), (1e-6, 1e-6))
"""Stands for the market of a plan that bids once or not at all, which its file does not have."""


class Replanner:
    """Holds what the run goes by: at first its plan, and then what the comparisons make of that."""

    def __init__(
        self,
        cluster: Rented,
        layout: Layout,
        plan: Plan | None,
        policy: StorePolicy,
        deadline_hours: float | None,
    ) -> None:
        self._cluster, self._layout, self._plan, self._policy = cluster, layout, plan, policy
        self._planned = self._profiles = cluster.profiles
        self._deadline_hours, self._saving_hours = deadline_hours, 0.0
        known = plan.provisioning if plan else None
        self.market = known or Provisioning(NO_LOSSES, 0.0, plan.start_up_hours if plan else 0.0)
        syncs = tuple(Sync(*pair) for pair in sorted(plan.sync_periods.items())) if plan else ()
        self.choice = Choice(cluster.size.transient, self.market.reserve, syncs)
        self.records: list[dict[str, Any]] = []
        self._model_error = plan.forecast.model_error if plan and plan.forecast else 0.0
        self._is_loading = True
        self._times, self._judged_seconds = TaskTimes(), 0.0
        self._judged_iterations: list[int] = []
        self._slowdown = 1.0

    @property
    def deadline_hours(self) -> float | None:
        """For the work that `work_profile` counts."""
        deadline = self._deadline_hours
        return deadline and max(deadline - self._saving_hours, NO_TIME_HOURS)

    def work_profile(self, slowdown: float) -> WorkProfile:
        splitter = self._splitter([each.slowed(slowdown) for each in self._profiles])
        size, (spot, reserve, syncs) = self._size, self.choice
        lay_out = splitter.measure if size == self._cluster.size else splitter.regroup
        workload = time_layout(splitter, lay_out(self._layout, size), size)
        workload = replace(workload, model_error=self._model_error)
        figures = syncs, reserve, self.market.boot_hours, forecast_prices()
        return WorkProfile.of(splitter, workload, *figures, loses_parts=spot > 0)

    def review(self, coordinator: Coordinator, hours: float, living_spot: int, bids: bool) -> bool:
        """Returns whether the run's speed, work, nodes or margins have changed. `bids` says whether
        the run may take spot nodes."""
        if coordinator.task_times is not self._times:
            # The run has begun, or begun again with smaller tiles.
            self._times, self._judged_seconds = coordinator.task_times, 0.0
            self._layout = with_iterations(coordinator.unrolled.layout, self._iterations)
            coordinator.set_syncs(dict(self.choice.syncs))
        if not (self._plan and self._plan.profiles):
            return False
        overruns = self._review_loops(coordinator)
        has_changed, surprises = self._review_speed(coordinator)
        if causes := [*surprises, *overruns]:
            self._replan(backlog_of(coordinator), " and ".join(causes), hours, living_spot, bids)
            coordinator.set_syncs(dict(self.choice.syncs))
        return has_changed or bool(causes)

    def _review_loops(self, coordinator: Coordinator) -> list[str]:
        """Returns a clause for each loop that is from now on priced at more iterations."""
        counts = list(map(max, self._iterations, expected_iterations(coordinator.history)))
        if counts in (self._iterations, self._judged_iterations):
            return []
        self._judged_iterations, before = counts, self._layout
        longer = with_iterations(before, counts)
        old_runs, new_runs = (each.template.job_runs for each in (before, longer))
        old_hours, new_hours = (self._hours_of(r, self._profiles) for r in (old_runs, new_runs))
        if new_hours < LONGER_LOOPS_RATIO * old_hours:
            return []
        self._layout = longer
        self._extend_time_limit(new_hours / old_hours)
        return [
            f"the loop at {loop.origin} has outlasted "
            f"{format_count(loop.expected_iter, 'iteration')} and now counts as {count:,}"
            for loop, count in zip(before.template.loops, counts, strict=True)
            if count > loop.expected_iter
        ]

    def _review_speed(self, coordinator: Coordinator) -> tuple[bool, list[str]]:
        """Returns whether the speed or margins have changed, and a clause if that is far."""
        if self._times.seconds <= MORE_EVIDENCE_RATIO * self._judged_seconds:
            return False, []
        self._judged_seconds = self._times.seconds
        corrections = self._corrections()
        if not any(each.ratios for each in corrections):
            return False, []
        backlog, was_loading, self._is_loading = backlog_of(coordinator), self._is_loading, False
        real = [each.applied_to(m) for each, m in zip(corrections, self._planned, strict=True)]
        error = self._model_error
        if measured_share(corrections[-1], self._layout, backlog.left, self._planned[-1]) > 1 / 2:
            self._model_error = min(error, MODEL_ERRORS["measured"])
        real_hours, planned_hours, assumed_hours = (
            self._hours_of(backlog.left, each) for each in (real, self._planned, self._profiles)
        )
        is_far_off = not 1 / FAR_OFF_RATIO <= real_hours / assumed_hours <= FAR_OFF_RATIO
        if not (is_far_off or was_loading or error != self._model_error):
            return False, []
        self._profiles = tuple(real)
        saving_seconds = save_seconds(self._splitter(real), self._layout, self._size)
        self._saving_hours = saving_seconds / SECONDS_PER_HOUR
        if not is_far_off:
            return True, []
        slowdown = real_hours / planned_hours
        self._extend_time_limit(max(slowdown, 1) / max(self._slowdown, 1))
        self._slowdown = slowdown
        return True, [f"the work takes {slowdown:.2g} times as long as planned"]

    def _extend_time_limit(self, ratio: float) -> None:
        """Nobody asked for the time limit, so slow nodes or long loops are no reason to hurry."""
        limit_hours = self.market.time_limit_hours
        self.market = replace(self.market, time_limit_hours=limit_hours and ratio * limit_hours)

    def save_profiles(self) -> None:
        others = self._plan.pool_profiles if self._plan else ()
        if self._times.totals:
            machines = *self._planned, *others
            for machine, correction in zip(machines, self._corrections(others), strict=True):
                save_measured(machine, correction, self._layout.template)

    @property
    def _iterations(self) -> list[int]:
        return [loop.expected_iter for loop in self._layout.template.loops]

    @property
    def _size(self) -> ClusterSize:
        return self._cluster.size._replace(transient=self.choice.spot)

    def _splitter(self, profiles: Sequence[Machine]) -> Splitter:
        primary, transient, template = profiles[0], profiles[-1], self._layout.template
        return Splitter(template, primary, False, transient, self._policy, self._is_loading)

    def _corrections(self, others: Sequence[Machine] = ()) -> list[Correction]:
        """For each of the plan's profiles and then of other types, from its own tasks alone."""
        splitter, size = self._splitter(self._planned), self._cluster.size
        workload = time_layout(splitter, splitter.measure(self._layout, size), size)
        # The model has the waits for a disk or for the primary nodes elsewhere than in its tasks.
        spills = workload.storage.peak_bytes > size.nodes * workload.tile_memory_bytes
        links = () if spills else ("bucket",) if workload.feeding_hours.any() else LINKS
        by_role = {"primary": self._planned[0], "transient": self._planned[-1]}
        by_name = {each.name: each for each in others}
        samples: dict[Machine | None, dict[tuple[Setting, int], TaskTotals]] = defaultdict(dict)
        for (setting, job), totals in self._times.totals.items():
            own = by_role[setting.role]
            machine = own if setting.machine in ("", own.name) else by_name.get(setting.machine)
            samples[machine][setting, job] = totals
        return [measure(samples[each], each, links) for each in (*self._planned, *others)]

    def _hours_of(self, runs: Floats, profiles: Sequence[Machine]) -> float:
        """For so many runs of each job."""
        splitter, size = self._splitter(profiles), self._cluster.size
        workload = time_layout(splitter, splitter.measure(self._layout, size), size)
        job_hours = workload.by_job(workload.full_hours) / self._layout.template.job_runs
        return max(float(runs @ job_hours), NO_TIME_HOURS)

    def _replan(
        self, backlog: Backlog, cause: str, hours: float, living_spot: int, bids: bool
    ) -> None:
        plan, allowance, present = self._plan, self._cluster.allowance(), self.choice
        assert plan
        offer = self._cluster.spot_offer(present.spot)
        if not plan.provisioning:
            self.market = replace(self.market, spot_price=offer.price)
        if not bids:
            present = present._replace(spot=living_spot)
        counts = range(present.spot, present.spot + 1)
        # A count that the user has given stays.
        if bids and plan.provisioning and self._cluster.size == plan.size:
            most = max(min(allowance.spot_nodes, MAX_NODES), present.spot)
            counts = range(math.ceil(plan.transient / 2), most + 1)

        def from_now(total_hours: float | None) -> float | None:
            return total_hours and max(total_hours - hours, NO_TIME_HOURS)

        situation = Situation(
            splitter=self._splitter(self._profiles),
            layout=self._layout,
            primary=self._size.primary,
            present=present,
            living_spot=living_spot,
            is_up=offer.nodes > 0,
            runs_left=backlog.left,
            runs_at_worst=backlog.at_worst,
            market=replace(self.market, time_limit_hours=from_now(self.market.time_limit_hours)),
            model_error=self._model_error,
            deadline_hours=from_now(self.deadline_hours),
            most_cost=allowance.cost,
            most_hours=allowance.hours - self._saving_hours,
            spot_counts=counts,
            most_reserve=min(allowance.reserve_nodes, MAX_NODES),
        )
        found = replan(situation)
        self.records.append(record := self._record(found, hours))
        warn(f"{cause}, so {self._news(found, record)}")
        self.choice = found.choice

    def _record(self, found: Replanned, hours: float) -> dict[str, Any]:
        spent, (spot, reserve, syncs) = self._cluster.bill()["cost"], found.choice
        return {
            "at_hours": hours,
            "slowdown": self._slowdown,
            "expected_iter": self._iterations,
            "transient": spot,
            "reserve": reserve,
            "syncs": [sync.job for sync in syncs],
            "expected_cost": spent + found.outcomes.expected_cost,
            "expected_hours": hours + float(np.mean(found.outcomes.hours)) + self._saving_hours,
        }

    def _news(self, found: Replanned, record: dict[str, Any]) -> str:
        changes = [
            f"{format_count(new, name)} instead of {old:,}"
            for name, new, old in zip(
                ("spot node", "reserve node"), found.choice[:2], self.choice[:2], strict=True
            )
            if new != old
        ]
        changes += ["other syncs"] if found.choice.syncs != self.choice.syncs else []
        risk = ""
        if found.stopped_share > RISK_WORTH_TELLING:
            risk = ". It may stop at its max_cost or max_hours, and can then be resumed"
        elif self._deadline_hours and found.late_share > RISK_WORTH_TELLING:
            risk = ". It may miss its deadline"
        return (
            f"the rest was planned again, with {', '.join(changes) or 'the same nodes'}: the whole "
            f"run should cost {format_dollars(record['expected_cost'])} and take "
            f"{format_hours(record['expected_hours'])}{risk}"
        )
