"""A cloud whose nodes are a local cluster's processes, and whose capacity is a history's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from threading import Event, RLock

import numpy as np

from cumulon.optimizer.policy.zones import ASK_HOURS, Stakes, ZoneChooser
from cumulon.plans.resources import Machine
from cumulon.runtime.autoscale.replayed_market import ReplayedMarket, ReplayedPool
from cumulon.runtime.backends.dask.local_cluster import LocalCluster
from cumulon.runtime.cluster import Offer
from cumulon.runtime.protocol import ClusterNode

RETRY_HOURS = 1 / 60
"""After a refusal a run waits so long before it asks again, as on EC2."""
INSTANT_HOURS = 1e-6
POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Lease:
    pool: ReplayedPool | None
    """None for an on-demand node."""
    node: ClusterNode | None = None
    """None while it starts."""


@dataclass
class Tally:
    """Nodes count from when they are given. A loss is of nodes that had started."""

    spot_node_hours: float = 0
    reserve_node_hours: float = 0
    losses: int = 0
    partial_losses: int = 0


class ReplayedCloud:
    """`Resizable`, `Zoned` and `Mixed`. Prices are public, but a run must ask to learn capacity."""

    def __init__(
        self,
        cluster: LocalCluster,
        market: ReplayedMarket,
        stakes: Stakes,
        clock: Callable[[], float],
        hours_a_second: float,
        boot_hours: float,
    ) -> None:
        """`clock` gives the history's hours. A start takes `boot_hours` beyond a process's own."""
        self.size, self.tally, self.hours = cluster.size, Tally(), 0.0
        self.spot_cost = 0.0
        """With the traffic of all nodes that are away from the primary nodes."""
        self.used_zones: list[str] = []
        self.zones = ZoneChooser(list(market.outlooks.values()), stakes)
        self._cluster, self._market, self._clock = cluster, market, clock
        self._hours_a_second, self._boot_hours = hours_a_second, boot_hours
        self._leases: list[_Lease] = []
        self._lock, self._retry_hours = RLock(), 0.0
        self._publish_prices()
        self.zone = self.zones.preferred(0)[0]

    @property
    def nodes(self) -> list[ClusterNode]:
        return self._cluster.nodes

    def machine_of(self, node: ClusterNode) -> Machine | None:
        return self._cluster.machine_of(node)

    def launch(self) -> None:
        """Ask for the transient nodes that the cluster has, and end those that are not given."""
        spare = [node for node in self.nodes if node.role == "transient"]
        for zone in self.zones.preferred(0) if spare else ():
            if self._lease(zone, len(spare), 1):
                break
            self.hours += ASK_HOURS
            self.zones.found_empty(zone, self.hours)
        if len(self._leases) < len(spare):
            self._retry_hours = math.inf
        for lease in self._leases:
            fitting = (n for n in spare if self.machine_of(n) == self._pace_of(lease))
            if node := next(fitting, None):
                lease.node = node
                spare.remove(node)
        self._cluster.remove(spare)
        self._start([lease for lease in self._leases if not lease.node])

    def advance(self, hours: float, reclaims: bool = True) -> None:
        """Charge for the time up to `hours`, and take back what the pools lost in it."""
        with self._lock:
            if (length := hours - self.hours) < INSTANT_HOURS:
                return
            living, edges = set(self.nodes), np.array([self.hours, hours])
            self._leases = [each for each in self._leases if each.node in {None, *living}]
            traffic_price, taken = self._market.outlooks[self.zone].traffic_price, []
            self.spot_cost += length * len(self._leases) * traffic_price
            self.tally.reserve_node_hours += length * len(self._held(None))
            for pool in {lease.pool for lease in self._leases if lease.pool}:
                held, ((share,), (price,)) = self._held(pool), pool.between(edges)
                self.tally.spot_node_hours += length * len(held)
                self.spot_cost += length * len(held) * float(price)
                # The oldest go first: they hold the most tiles, which makes the harder test.
                taken += held[: max(len(held) - self._count(share), 0)]
            self.hours = hours
            self._publish_prices()
            if taken and reclaims:
                self._reclaim(taken)

    def spot_offer(self) -> Offer:
        with self._lock:
            # However fast the replay, the policy gets to see a refusal.
            if math.isinf(self._retry_hours):
                self._retry_hours = self.hours + RETRY_HOURS
            held = self._spot_count
            zone = self.zone if held else self.zones.preferred(self.hours)[0]
            price = self.zones.prices[zone] + self._market.outlooks[zone].traffic_price
            return Offer(held if self.hours < self._retry_hours else self.size.transient, price)

    def acquire(self, count: int, on_demand: bool, unwanted: Event) -> list[ClusterNode]:
        if on_demand:
            with self._lock:
                self.advance(self._clock())
                leases = self._enter(self.zone, [None] * count)
            return self._boot(leases, unwanted)
        zones = [self.zone] if self._leases else self.zones.preferred(self.hours)
        leases = self._ask(zones, count, False, unwanted)
        nodes = self._boot(leases, unwanted)
        if len(leases) < count and len(nodes) == len(leases) and not unwanted.is_set():
            self._retry_hours = math.inf
        return nodes

    def move(self, count: int, zones: Sequence[str], unwanted: Event) -> list[ClusterNode]:
        return self._boot(self._ask(zones, count, True, unwanted), unwanted)

    def remove(self, nodes: Iterable[ClusterNode]) -> None:
        gone = set(nodes)
        with self._lock:
            self._leases = [lease for lease in self._leases if lease.node not in gone]
        self._cluster.remove(gone)

    def close(self) -> None:
        self._cluster.close()

    @property
    def _spot_count(self) -> int:
        return sum(lease.pool is not None for lease in self._leases)

    def _held(self, pool: ReplayedPool | None) -> list[_Lease]:
        return [lease for lease in self._leases if lease.pool is pool]

    def _count(self, share: float) -> int:
        return math.floor(self.size.transient * share + 0.5)

    def _publish_prices(self) -> None:
        for zone in self.zones.prices:
            pools = self._market.pools_in(zone)
            self.zones.prices[zone] = min(pool.price_at(self.hours) for pool in pools)

    def _reclaim(self, taken: list[_Lease]) -> None:
        self._end(taken)
        if any(lease.node for lease in taken):
            self.tally.losses += 1
            self.tally.partial_losses += self._spot_count > 0
        if not self._spot_count:
            # An earlier refusal was this zone's alone.
            self._retry_hours = 0
            self.zones.found_empty(self.zone, self.hours)

    def _ask(
        self, zones: Sequence[str], count: int, is_move: bool, unwanted: Event
    ) -> list[_Lease]:
        for zone in zones:
            with self._lock:
                self.advance(self._clock())
                # The reserve may have come meanwhile.
                is_barred = self._leases and zone != self.zone and not is_move
                if is_barred or unwanted.is_set():
                    continue
                if leases := self._lease(zone, count, count if is_move else 1):
                    return leases
                if not (zone == self.zone and self._spot_count):
                    self.zones.found_empty(zone, self.hours)
            self._wait(self.hours + ASK_HOURS, unwanted)
        return []

    def _lease(self, zone: str, count: int, least: int) -> list[_Lease]:
        """From the zone's cheapest pools that have any. None if they have under `least`."""
        free: list[ReplayedPool | None] = []
        for pool in sorted(self._market.pools_in(zone), key=lambda p: p.price_at(self.hours)):
            (share,), _ = pool.between(self.hours + np.array([0, INSTANT_HOURS]))
            free += [pool] * (self._count(share) - len(self._held(pool)))
        return self._enter(zone, free[:count]) if len(free) >= least else []

    def _enter(self, zone: str, pools: Sequence[ReplayedPool | None]) -> list[_Lease]:
        elsewhere, self.zone = self._leases if zone != self.zone else [], zone
        self._end(elsewhere)
        if self.used_zones[-1:] != [zone]:
            self.used_zones.append(zone)
        self._leases += (leases := [_Lease(pool) for pool in pools])
        return leases

    def _end(self, leases: list[_Lease]) -> None:
        self._leases = [lease for lease in self._leases if lease not in leases]
        self._cluster.remove([lease.node for lease in leases if lease.node])

    def _boot(self, leases: list[_Lease], unwanted: Event) -> list[ClusterNode]:
        if not leases:
            return []
        self._wait(self.hours + self._boot_hours, unwanted, lambda: self._still_held(leases))
        try:
            self._start([] if unwanted.is_set() else self._still_held(leases))
        finally:
            with self._lock:
                held = self._still_held(leases)
                self._end([lease for lease in leases if not (lease.node and lease in held)])
        return [lease.node for lease in held if lease.node]

    def _still_held(self, leases: list[_Lease]) -> list[_Lease]:
        return [lease for lease in leases if lease in self._leases]

    def _start(self, leases: list[_Lease]) -> None:
        for pace in dict.fromkeys(map(self._pace_of, leases)):
            alike = [lease for lease in leases if self._pace_of(lease) == pace]
            nodes = self._cluster.add(transient=len(alike), pace=pace)
            with self._lock:
                for lease, node in zip(alike, nodes, strict=False):
                    lease.node = node

    def _pace_of(self, lease: _Lease) -> Machine | None:
        own = self._cluster.pace
        return own and ((lease.pool and lease.pool.profile) or own)

    def _wait(
        self, until_hours: float, unwanted: Event, matters: Callable[[], object] = lambda: True
    ) -> None:
        while matters() and (left_hours := until_hours - self._clock()) > 0:
            if unwanted.wait(min(left_hours / self._hours_a_second, POLL_SECONDS)):
                return
