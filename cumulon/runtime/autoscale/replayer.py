"""Runs a local cluster on a history's clock, and has it follow the policy as a rented one would."""

from dataclasses import asdict, replace
from time import monotonic
from typing import Any

from cumulon.optimizer.model.timing import SPOT_PRICE_RATIO
from cumulon.optimizer.policy.zones import Stakes
from cumulon.optimizer.simulation.problem import NO_TIME_HOURS
from cumulon.optimizer.simulation.work_profile import WorkProfile
from cumulon.optimizer.usage import PriceList, hourly_bill
from cumulon.plans.physical.layout import Layout
from cumulon.plans.physical.overruns import expected_iterations, with_iterations
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.plan import Plan
from cumulon.plans.provisioning import Provisioning
from cumulon.plans.resources import ClusterPools
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.autoscale.backlog import Backlog, backlog_of
from cumulon.runtime.autoscale.provisioner import Provisioner, work_profile_of
from cumulon.runtime.autoscale.replay import Replay
from cumulon.runtime.autoscale.replayed_cloud import ReplayedCloud
from cumulon.runtime.autoscale.replayed_market import ReplayedMarket
from cumulon.runtime.autoscale.transient_nodes import TransientNodes
from cumulon.runtime.backends.dask.local_cluster import LocalCluster
from cumulon.runtime.backends.dask.session import TICK_SECONDS
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.errors import warn
from cumulon.tiles.units import SECONDS_PER_HOUR, format_hours


class Replayer:
    had_earlier_run = False

    def __init__(
        self,
        replay: Replay,
        cluster: LocalCluster,
        layout: Layout,
        plan: Plan | None,
        policy: StorePolicy,
        check_seconds: float,
    ) -> None:
        self._cluster, self._layout, self._plan = cluster, layout, plan
        self._size, self._policy = cluster.size, policy
        self.deadline_hours = replay.deadline_hours(plan)
        # The cluster is up already, so the start of its first nodes is as long as the plan expects.
        self._start_up_hours = plan.start_up_hours if plan else 0.0
        self._hours_a_second = replay.speed_for(plan) / SECONDS_PER_HOUR
        self._check_hours = check_seconds * self._hours_a_second
        # Without a priced plan, the machine's price only weighs the policy's choices.
        self._is_priced = bool(plan and plan.node_pools)
        machines = (plan and plan.profiles) or [cluster.machine]
        self._pools = ClusterPools.of(machines, self._size)
        self._price = machines[0].on_demand_price
        known = plan.provisioning if plan else None
        spot_price = known.spot_price if known else SPOT_PRICE_RATIO * self._price
        market = ReplayedMarket(replay, plan, self._size.primary > 0, spot_price)
        self._provisioning = provisioning = self._adapted(
            known or Provisioning(market.fitted.spells, spot_price, 0)
        )
        bids_once = plan and plan.transient and not known and not replay.deadline
        self._provisioner, stakes = None, Stakes(0, provisioning.boot_hours, self._price)
        if layout.template.jobs and not (bids_once and self._size.primary):
            deadline = self.deadline_hours
            allowed_hours = deadline and max(deadline - self._start_up_hours, NO_TIME_HOURS)
            self._provisioner = Provisioner(self._work_profile, provisioning, allowed_hours)
            runs = layout.template.job_runs
            stakes = self._provisioner.stakes(Backlog(runs, runs))
        boot_hours = max(provisioning.boot_hours - cluster.boot_seconds * self._hours_a_second, 0)
        self._cloud = ReplayedCloud(
            cluster, market, stakes, self._now_hours, self._hours_a_second, boot_hours
        )
        self._cloud.launch()
        self._nodes = TransientNodes(self._cloud, cluster.pace)
        self._started: float | None = None
        self._hours = self._launch_hours = self._cloud.hours
        self._tally = self._take_tally()

    @property
    def hours(self) -> float:
        return self._start_up_hours + self._hours

    @property
    def speed(self) -> float:
        return self._hours_a_second * SECONDS_PER_HOUR

    @property
    def reserve_nodes(self) -> int:
        return len(self._nodes.reserve.nodes)

    def bill_items(self) -> dict[str, float] | None:
        """A replay meters only the nodes."""
        cloud, reserve_price = self._cloud, self._pools.reserve.machine.on_demand_price
        on_demand = cloud.tally.reserve_node_hours * reserve_price
        on_demand += self._hours * hourly_bill([self._pools.steady], PriceList()).total
        return {"on_demand": on_demand, "spot": cloud.spot_cost} if self._is_priced else None

    def observe(self, coordinator: Coordinator) -> None:
        hours, cloud, nodes = self._now_hours(), self._cloud, self._nodes
        if hours - self._hours < self._check_hours and not coordinator.done:
            return
        self._hours = hours
        cloud.advance(hours, reclaims=not coordinator.done)
        if coordinator.done:
            self._tally = self._take_tally()
            return
        nodes.drop_lost(cloud.hours)
        if self._provisioner:
            self._review_loops(coordinator, self._provisioner)
            step_hours, backlog = 2 * TICK_SECONDS * self._hours_a_second, backlog_of(coordinator)
            offer, full_count = cloud.spot_offer(), self._size.transient
            nodes.follow(self._provisioner, hours, step_hours, backlog, offer, full_count)
        elif not self._size.primary:
            # The run only copies its inputs, but somebody must.
            nodes.reserve.hold(int(not nodes.spot.wanted))

    def close(self) -> None:
        self._nodes.close()
        # Later runs get the tilings that they would have had.
        self._cluster.size = self._size

    def summary(self) -> dict[str, Any]:
        """Times are the history's, from the command. Costs are from when nodes can work."""
        hours, deadline = self.hours, self.deadline_hours
        if deadline and hours > deadline:
            late = (
                f"took {format_hours(hours)}, and missed its deadline of {format_hours(deadline)}"
            )
            warn(f"the replayed run {late}")
        return {
            "hours": hours,
            "deadline_hours": deadline,
            "met_deadline": None if deadline is None else hours <= deadline,
        } | self._tally

    def _review_loops(self, coordinator: Coordinator, provisioner: Provisioner) -> None:
        """The policy is made again for loops that have outlasted their expected iterations."""
        known = [loop.expected_iter for loop in self._layout.template.loops]
        counts = list(map(max, known, expected_iterations(coordinator.history)))
        if counts != known:
            self._layout = with_iterations(self._layout, counts)
            provisioner.refit()

    def _now_hours(self) -> float:
        """The clock starts with the run's first event."""
        now = monotonic()
        self._started = now if self._started is None else self._started
        return self._launch_hours + (now - self._started) * self._hours_a_second

    def _take_tally(self) -> dict[str, Any]:
        cloud, self.final_items = self._cloud, self.bill_items()
        return asdict(cloud.tally) | {
            "rejoins": self._nodes.spot.joins,
            "moves": len(cloud.used_zones[1:]),
            "zones": list(filter(None, cloud.used_zones)),
            "cost": self.final_items and sum(self.final_items.values()),
        }

    def _adapted(self, provisioning: Provisioning) -> Provisioning:
        """To this cluster's size, and to the time that its processes take to start."""
        plan, size = self._plan, self._size
        if not (provisioning.reserve and plan and size == (plan.primary, plan.transient)):
            reserve = max(size.transient, size.primary + 1) * bool(self.deadline_hours)
            provisioning = replace(provisioning, reserve=reserve)
        boot_seconds = self._cluster.boot_seconds * max(provisioning.reserve / size.nodes, 1)
        return replace(
            provisioning,
            boot_hours=max(provisioning.boot_hours, boot_seconds * self._hours_a_second),
        )

    def _work_profile(self, slowdown: float) -> WorkProfile:
        machine = self._cluster.machine.slowed(slowdown * self._hours_a_second * SECONDS_PER_HOUR)
        machine = replace(machine, on_demand_price=self._price)
        splitter = Splitter(self._layout.template, machine, policy=self._policy)
        return work_profile_of(splitter, self._layout, self._size, self._plan, self._provisioning)
