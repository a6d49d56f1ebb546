"""Holds the spot nodes and the reserve that the policy asks for, in the zone that it chooses."""

from statistics import fmean

import numpy as np

from cumulon.optimizer.policy.refusals import Refusals
from cumulon.plans.resources import Machine
from cumulon.runtime.autoscale.backlog import Backlog
from cumulon.runtime.autoscale.pool_scaler import PoolScaler
from cumulon.runtime.autoscale.provisioner import NodeCounts, Provisioner
from cumulon.runtime.cluster import Mixed, Offer, Resizable, Zoned
from cumulon.runtime.protocol import ClusterNode

MOVE_REST_HOURS = 1 / 60
"""A run tries to move no sooner than this, or than a changeover, after it came or last tried."""


class TransientNodes:
    """Rented runs and replays both use it, so a replay shows what a rented run would do."""

    def __init__(self, cluster: Resizable, own_type: Machine | None = None) -> None:
        """`own_type` is the profile that the policy takes all transient nodes to have."""
        living = [node for node in cluster.nodes if node.role == "transient"]
        self.spot = PoolScaler(cluster, living, False)
        self.reserve = PoolScaler(cluster, [], True)
        self._zoned = cluster if isinstance(cluster, Zoned) else None
        self._mixed, self._own_type = cluster if isinstance(cluster, Mixed) else None, own_type
        self._speeds: dict[ClusterNode, float] = {}
        self._zone = self._zoned.zone if self._zoned else ""
        """Where the nodes were, apart from a move that is under way."""
        self._launch_hours = self._asked_hours = self._reserve_since = 0.0
        self._refusals = Refusals(1)
        self._has_tried_all_zones = False

    def drop_lost(self, launch_hours: float) -> int:
        """Begins each check, at that time since the launch. Returns the spot nodes lost."""
        self._launch_hours, lost = launch_hours, self.spot.drop_lost()
        self.reserve.drop_lost()
        if self._zoned and lost and not self.spot.nodes:
            self._zoned.zones.found_empty(self._zone, launch_hours)
        if self._zoned and not self.spot.is_moving:
            self._zone = self._zoned.zone
        return lost

    def hold(self, spot: int, reserve: int) -> None:
        self.spot.hold(spot)
        self.reserve.hold(reserve)

    def follow(
        self,
        provisioner: Provisioner,
        hours: float,
        step_hours: float,
        backlog: Backlog,
        offer: Offer,
        full_count: int,
    ) -> None:
        """`full_count` is how many spot nodes the run wants when it can have them all."""
        spot, reserve, living = self.spot, self.reserve, len(self.spot.nodes)
        if spot.is_moving:
            offer = offer._replace(nodes=max(offer.nodes, spot.wanted))
        if self._zoned:
            self._zoned.zones.stakes = provisioner.stakes(backlog)
        offer = offer._replace(age_hours=self._age_hours(offer, hours))
        self._reserve_since = self._reserve_since if reserve.wanted else hours
        counts = living, min(spot.starting, max(offer.nodes - living, 0))
        nodes = NodeCounts(
            *counts,
            len(reserve.nodes),
            reserve.starting,
            hours - self._reserve_since,
            self._spot_speed(),
        )
        spot_count, reserve_count = provisioner.wanted(hours, step_hours, backlog, nodes, offer)
        self.aim_at(min(spot_count, full_count), reserve_count, full_count)

    def aim_at(self, spot_count: int, reserve_count: int, full_count: int) -> None:
        """Like `hold`, but it may change zones, and leaves no reserve for a mere hope."""
        spot, reserve, living = self.spot, self.reserve, len(self.spot.nodes)
        if self._zoned and spot_count and not (reserve_count or spot.is_asking):
            self._move_if_better(self._zoned, spot_count, full_count)
        has_left = self._zoned and spot.is_moving and self._zoned.zone != self._zone
        # A cloud may still refuse the spot nodes, so the reserve stays until they have joined.
        if spot_count and not (living or has_left):
            reserve_count = max(reserve_count, reserve.wanted)
        self.hold(spot_count, reserve_count)
        if spot.is_moving or (spot.is_asking and not living):
            self._asked_hours = self._launch_hours

    def close(self) -> None:
        self.spot.close(keep=True)
        self.reserve.close(keep=False)

    def _spot_speed(self) -> float:
        if not (self._mixed and (own := self._own_type) and self.spot.nodes):
            return 1
        for node in set(self.spot.nodes) - self._speeds.keys():
            profile = self._mixed.machine_of(node) or own
            self._speeds[node] = profile.flops_per_second / own.flops_per_second
        return fmean(map(self._speeds.__getitem__, self.spot.nodes))

    def _age_hours(self, offer: Offer, hours: float) -> float:
        run, is_up = np.zeros(1, np.intp), np.array([offer.nodes > 0])
        # An offer is only a hope, so it tells nothing unless it is empty.
        if self.spot.nodes or not offer.nodes:
            self._refusals.note(run, ~is_up, hours, 0)
        return self._refusals.ages_hours(run, is_up, hours).item()

    def _move_if_better(self, cluster: Zoned, count: int, full_count: int) -> None:
        zones, now, living = cluster.zones, self._launch_hours, len(self.spot.nodes)
        if living:
            self._has_tried_all_zones = False
            rest_hours = max(MOVE_REST_HOURS, zones.stakes.changeover_hours)
            # Nodes that may be had in this zone are asked for first.
            is_due = count <= living and now - self._asked_hours >= rest_hours
            share = min(living / full_count, 1)
            if is_due and (better := zones.better_than(self._zone, share, now)):
                self.spot.move(full_count, better)
        elif self.reserve.wanted and len(ranked := zones.ranked(now)) > 1:
            # The reserve ties a plain request to its own zone. That comes second, for a part.
            self._has_tried_all_zones = not self._has_tried_all_zones
            if self._has_tried_all_zones:
                self.spot.move(count, ranked)
