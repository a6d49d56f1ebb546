"""Follows the provisioning policy in a real run, whose speed it learns as it goes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.model.timing import time_layout
from cumulon.optimizer.policy.provisioning import ClusterState
from cumulon.optimizer.policy.zones import Stakes
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.optimizer.usage import forecast_prices
from cumulon.plans.physical.layout import Layout
from cumulon.plans.plan import Plan
from cumulon.plans.provisioning import Provisioning
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.autoscale.backlog import Backlog
from cumulon.runtime.cluster import Offer

PRIOR_SHARE = 0.1
"""The predicted speed weighs as much as observing this share of the work."""
RETIMING_RATIO = 1.15
"""The time model is fitted again once the observed speed is off by this factor."""
SAFETY_RATIO = 1.25
"""The rest of a run may be so much slower than it has been, and still meet its deadline."""


class NodeCounts(NamedTuple):
    spot: int
    spot_starting: int
    reserve: int
    reserve_starting: int
    reserve_hours: float
    """Since the reserve was requested."""
    spot_speed: float = 1
    """Of the spot nodes' types, beside the plan's own. The reserve gets no credit for it."""


def work_profile_of(
    splitter: Splitter,
    layout: Layout,
    size: ClusterSize,
    plan: Plan | None,
    provisioning: Provisioning,
) -> WorkProfile:
    workload = time_layout(splitter, splitter.measure(layout, size), size)
    syncs = tuple(Sync(*pair) for pair in plan.sync_periods.items()) if plan else ()
    return WorkProfile.of(
        splitter, workload, syncs, provisioning.reserve, provisioning.boot_hours, forecast_prices()
    )


class Provisioner:
    """Says how many nodes to hold. It is given the time, and has no clock or I/O."""

    def __init__(
        self,
        work_profile_at: Callable[[float], WorkProfile],
        provisioning: Provisioning,
        deadline_hours: float | None,
        start_hours: float = 0.0,
    ) -> None:
        """`work_profile_at(ratio)` is for nodes that take so many times as long as predicted."""
        self._start_hours = start_hours
        self.follow(work_profile_at, provisioning, deadline_hours, start_hours)

    def follow(
        self,
        work_profile_at: Callable[[float], WorkProfile],
        provisioning: Provisioning,
        deadline_hours: float | None,
        hours: float,
        backlog: Backlog | None = None,
    ) -> None:
        """Go by this prediction from now on, and forget how the run has fared against others."""
        self._work_profile_at, self._provisioning = work_profile_at, provisioning
        self._deadline_hours = deadline_hours
        self._retime(1.0)
        self._job_weights, total = self._job_hours, self._work_profile.mode_costs.work_hours
        self._expected = self._done = PRIOR_SHARE * total
        self._hours, self._spot = hours, 0
        self._left = float(backlog.left @ self._job_weights) if backlog else total

    def refit(self) -> None:
        """Ask for the work profile again, since the work has changed. The learned speed stays."""
        self._retime(self._ratio)

    def wanted(
        self, hours: float, step_hours: float, backlog: Backlog, nodes: NodeCounts, offer: Offer
    ) -> tuple[int, int]:
        """The counts of spot and of reserve nodes, including those that are starting."""
        self._learn(hours, float(backlog.left @ self._job_weights), nodes)
        work_profile, held = self._work_profile, nodes.spot + nodes.spot_starting
        left, at_worst = (runs @ self._job_hours for runs in backlog)
        has_reserve = nodes.reserve + nodes.reserve_starting > 0
        # The policy itself allows for the model's error, where there is one.
        safety_ratio = 1 if work_profile.workload.model_error else SAFETY_RATIO
        figures = {
            "left_hours": left,
            "exposed_hours": safety_ratio * at_worst - left,
            "has_spot": held > 0,
            "has_reserve": has_reserve,
            "wait_hours": has_reserve
            * max(work_profile.mode_costs.changeover_hours - nodes.reserve_hours, 0),
            "is_up": offer.nodes > 0,
            "can_grow": offer.nodes > held and not nodes.spot_starting,
            "age_hours": offer.age_hours,
            "spot_rate": work_profile.spot_rate(offer.price),
            "has_all_spot": held >= work_profile.pools.spot.count,
            "seen_price": offer.price,
        }
        arrays = {name: np.array([value]) for name, value in figures.items()}
        desired = self._policy.decide(ClusterState(hours, step_hours, **arrays))
        # The model may give up spot nodes to be sure of its bound. Real ones can only help.
        is_kept = desired.keep_spot[0] or desired.reserve[0]
        spot = offer.nodes if desired.take_spot[0] else (held if is_kept else 0)
        return spot, work_profile.reserve * int(desired.reserve[0])

    def stakes(self, backlog: Backlog) -> Stakes:
        left, at_worst = (float(runs @ self._job_hours) for runs in backlog)
        slack_hours = float(self._policy.slack_hours(self._hours, np.array(left)))
        return self._work_profile.stakes(left, at_worst - left, slack_hours)

    def _learn(self, hours: float, left: float, nodes: NodeCounts) -> None:
        work_profile = self._work_profile
        shares = (
            work_profile.speedup_shares[min(nodes.spot, work_profile.pools.spot.count)]
            * nodes.spot_speed,
            nodes.reserve / max(work_profile.reserve, 1),
        )
        speed = float(work_profile.speed(np.array(shares[0]), shares[1]))
        self._expected += (hours - self._hours) * speed
        self._done += max(self._left - left, 0)
        self._hours, self._left = hours, left
        # Work shows only when a task ends, so up to a job's worth may be done and not yet seen.
        # The belief moves only as far as it must to agree with that.
        most_done = self._done + min(float(self._job_weights.max()), left)
        if nodes.spot < self._spot:
            # That work may have gone with the lost nodes, which is no sign that nodes are slow.
            unseen = max(min(self._expected / self._ratio, most_done) - self._done, 0)
            self._done += unseen * (1 - nodes.spot / self._spot)
        self._spot = nodes.spot
        ratio = min(max(self._ratio, self._expected / most_done), self._expected / self._done)
        if not 1 / RETIMING_RATIO < ratio / self._ratio < RETIMING_RATIO:
            self._retime(ratio)

    def _retime(self, ratio: float) -> None:
        self._ratio, self._work_profile = ratio, self._work_profile_at(ratio)
        workload, provisioning = self._work_profile.workload, self._provisioning
        runs = [job.runs for job in workload.layout.template.jobs]
        self._job_hours = workload.by_job(workload.alone_hours) / runs
        # Nobody asked for the time limit, so slow nodes are no reason to pay the on-demand price.
        limit_hours = (
            provisioning.time_limit_hours and max(ratio, 1) * provisioning.time_limit_hours
        )
        known = replace(provisioning, time_limit_hours=limit_hours)
        self._policy = self._work_profile.policy(known, self._deadline_hours, self._start_hours)
