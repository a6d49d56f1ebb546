"""Rents and returns a run's transient nodes, as its plan's policy asks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.plan import Plan
from cumulon.plans.provisioning import Provisioning
from cumulon.runtime.autoscale.backlog import backlog_of
from cumulon.runtime.autoscale.provisioner import Provisioner
from cumulon.runtime.autoscale.replanner import Replanner
from cumulon.runtime.autoscale.timing import AutoscaleTiming
from cumulon.runtime.autoscale.transient_nodes import TransientNodes
from cumulon.runtime.cluster import Rented
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.errors import warn
from cumulon.tiles.units import SECONDS_PER_HOUR, format_hours

STEP_HOURS = 10 / SECONDS_PER_HOUR
"""The longest time between two decisions that the policy allows for."""
IDLE_SECONDS = 30.0
"""Transient nodes are released after this long in which the run only saves its outputs."""


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    """For what a run can do without. Its paid work must not be lost to a fault there."""
    try:
        yield
    except Exception as error:
        warn(f"{consequence}: {error}")


class Autoscaler:
    speed = 1.0

    def __init__(
        self,
        cluster: Rented,
        layout: Layout,
        plan: Plan | None,
        policy: StorePolicy,
        timing: AutoscaleTiming,
    ) -> None:
        self._cluster, self._plan, self._timing = cluster, plan, timing
        self._nodes = TransientNodes(cluster, cluster.profiles[-1])
        self._origin_hours = cluster.begin_run()
        self.had_earlier_run = self._origin_hours > 0
        commanded_at = time.time() - self.hours * SECONDS_PER_HOUR
        self.deadline_hours = plan.hours_to_deadline(commanded_at) if plan else None
        self.replanner = Replanner(cluster, layout, plan, policy, self.deadline_hours)
        self._provisioner: Provisioner | None = None
        if plan and plan.provisioning and plan.profiles and cluster.size.transient:
            self._provisioner = Provisioner(*self._course, self.hours)
        self._next_check = self._needed_at = 0.0
        self._was_hit, self._spot_seen_hours = False, self.hours

    def observe(self, coordinator: Coordinator) -> None:
        now = time.monotonic()
        self._needed_at = self._needed_at if coordinator.needs_only_primaries else now
        if now < self._next_check or coordinator.done:
            return
        self._next_check, nodes = now + self._timing.check_seconds, self._nodes
        self._was_hit |= nodes.drop_lost(self._cluster.hours) > 0
        if not coordinator.needs_only_primaries:
            with _only_warning("the run goes on without comparing its speed with the plan's"):
                self._review(coordinator)
            self._scale(coordinator)
        elif now - self._needed_at >= IDLE_SECONDS:
            nodes.hold(0, 0)
        else:
            nodes.hold(len(nodes.spot.nodes), len(nodes.reserve.nodes))

    def close(self) -> None:
        self._nodes.close()
        with _only_warning("the measured speeds were not saved"):
            self.replanner.save_profiles()
        if (deadline := self.deadline_hours) and self.hours > deadline:
            warn(
                f"the run took {format_hours(self.hours)}, and missed its deadline of "
                f"{format_hours(deadline)}"
            )

    @property
    def hours(self) -> float:
        return self._cluster.hours - self._origin_hours

    @property
    def reserve_nodes(self) -> int:
        return len(self._nodes.reserve.nodes)

    def bill_items(self) -> dict[str, float]:
        items: dict[str, float] = self._cluster.bill()["items"]
        return items

    def _scale(self, coordinator: Coordinator) -> None:
        plan, hours, nodes, size = self._plan, self.hours, self._nodes, self._cluster.size
        living, full_count = len(nodes.spot.nodes), self.replanner.choice.spot
        offer = self._cluster.spot_offer(full_count)
        # A delay counts from launch, which may be later than the command.
        delay_hours = plan.delay_hours if plan and size.primary else 0
        if min(hours, self._cluster.hours) < delay_hours or not self._takes_spot:
            offer = offer._replace(nodes=living)
        if self._provisioner:
            backlog = backlog_of(coordinator)
            nodes.follow(self._provisioner, hours, STEP_HOURS, backlog, offer, full_count)
            return
        self._spot_seen_hours = hours if living else self._spot_seen_hours
        waited_hours = hours - self._spot_seen_hours
        has_waited = not size.primary and waited_hours >= self._timing.patience_hours
        spot_count = max(offer.nodes, living)
        may_leave = spot_count and (nodes.reserve.wanted or nodes.spot.is_moving)
        nodes.aim_at(spot_count, size.transient * (has_waited and not may_leave), full_count)

    @property
    def _course(self) -> tuple[Callable[[float], WorkProfile], Provisioning, float | None]:
        return self.replanner.work_profile, self.replanner.market, self.replanner.deadline_hours

    @property
    def _takes_spot(self) -> bool:
        """A plan that bids once was priced without new nodes after a hit."""
        bids_once = self._plan and not self._plan.provisioning and self._cluster.size.primary
        return not (bids_once and self._was_hit)

    def _review(self, coordinator: Coordinator) -> None:
        hours, replanner = self.hours, self.replanner
        if not replanner.review(coordinator, hours, len(self._nodes.spot.nodes), self._takes_spot):
            return
        if self._provisioner is None and replanner.choice.reserve:
            self._provisioner = Provisioner(*self._course)
        if self._provisioner:
            self._provisioner.follow(*self._course, hours, backlog_of(coordinator))
