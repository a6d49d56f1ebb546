"""Starts a fleet's transient instances in one zone at a time, and remembers who has refused."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic, time
from typing import Literal

from cumulon.cloud.aws.account.launch import LaunchRefused
from cumulon.cloud.aws.fleet import Fleet
from cumulon.cloud.aws.launch_spec import START_HOURS
from cumulon.optimizer.policy.zones import Stakes, ZoneChooser, assumed_outlook
from cumulon.plans.provisioning import ZoneOutlook
from cumulon.plans.resources import NodePool
from cumulon.runtime.cluster import Offer

Request = Literal["spot", "on-demand", "move"]
"""A move asks for all of its spot nodes or none, so a zone that refuses one may still have some."""
Launched = tuple[list[str], LaunchRefused | None]


class TransientZones:
    """Safe to use from several threads."""

    def __init__(self, fleet: Fleet, staying: Callable[[], list[str]]) -> None:
        """The fleet has its head. `staying()` gives the transient instances that are to stay."""
        self._fleet, self._staying, self._lock = fleet, staying, threading.Lock()
        outlooks = _outlooks(fleet)
        self.chooser = ZoneChooser(outlooks, _first_stakes(fleet))
        self._names = [outlook.name for outlook in outlooks]
        self._traffic_prices = {outlook.name: outlook.traffic_price for outlook in outlooks}
        self._retry_at: dict[tuple[str, Request], float] = {}

    def may_ask(self, request: Request) -> bool:
        zones = self.chooser.preferred(self._fleet.hours) if request == "spot" else self._names
        return bool(self._open([self._fleet.zone] if self._staying() else zones, request))

    def pause(self, request: Request, zone: str | None = None) -> None:
        """Ask that zone, or else any, again only after the retry time."""
        for name in [zone] if zone else self._names:
            self._retry_at[name, request] = monotonic() + self._fleet.timing.zone_retry_seconds

    def offer(self, wanted: int) -> Offer:
        fleet, prices = self._fleet, self.chooser.prices
        self._update_prices()
        pools = self._held_pools()
        held = [fleet.meter.spot_price(pool) for pool in pools if pool.is_spot]
        in_order = self.chooser.ranked if pools else self.chooser.preferred
        zones = [fleet.zone] if held else in_order(fleet.hours)
        usable = [
            zone
            for zone in zones
            # Only a move takes a run away from its reserve.
            if self._open([zone], "move" if pools and zone != fleet.zone else "spot")
            and prices[zone] <= fleet.spec.highest_spot_price
        ]
        best = (usable or zones)[0]
        price = sum(held) / len(held) if held else prices[best]
        return Offer(wanted if usable else len(held), price + self._traffic_prices[best])

    def launch(self, count: int, request: Request) -> Launched:
        """Beside the instances that are to stay, or else in the first zone that gives any."""
        with self._lock:
            zones = [self._fleet.zone] if self._staying() else self._ranked(request)
            names, refusal = self._ask(zones, count, request)
            if refusal and not refusal.zone_lacks_capacity:
                # Should the nodes be lost, a quota has room again.
                self.pause(request, self._fleet.zone if self._staying() else None)
            return names, refusal

    def move(self, count: int, zones: Sequence[str], end: Callable[[set[str]], None]) -> list[str]:
        """All the spot instances from the first of these zones that has them, or none. `end` gets
        those that are then in another zone."""
        with self._lock:
            names, refusal = self._ask([z for z in zones if z in self._names], count, "move")
            if refusal and not refusal.zone_lacks_capacity:
                self.pause("move")
            if names:
                instances, here = self._fleet.meter.instances, self._fleet.zone
                end({name for name in self._staying() if instances[name].pool.zone != here})
            return names

    def _ask(self, zones: Sequence[str], count: int, request: Request) -> Launched:
        fleet, names, refusal = self._fleet, list[str](), None
        pool = fleet.pools.reserve if request == "on-demand" else fleet.pools.spot
        for zone in self._open(zones, request):
            names, refusal = fleet.launch(replace(pool, count=count, zone=zone), request == "move")
            if not (refusal and refusal.zone_lacks_capacity):
                break
            self.pause(request, zone)
            if pool.is_spot:
                fleet.refusals[zone] = time()
                if not any(each.is_spot and each.zone == zone for each in self._held_pools()):
                    self.chooser.found_empty(zone, fleet.hours)
            if names:
                break
        return names, refusal

    def _held_pools(self) -> list[NodePool]:
        return [self._fleet.meter.instances[name].pool for name in self._staying()]

    def _open(self, zones: Sequence[str], request: Request) -> list[str]:
        """Those that may be asked now."""
        now = monotonic()
        zones = self._open(zones, "spot") if request == "move" else zones
        return [zone for zone in zones if self._retry_at.get((zone, request), -math.inf) <= now]

    def _ranked(self, request: Request) -> list[str]:
        fleet = self._fleet
        self._update_prices()
        if request == "spot":
            return self.chooser.preferred(fleet.hours)
        zones = self.chooser.ranked(fleet.hours)
        if fleet.spec.size.primary:
            # Their price is the same everywhere, and traffic is free beside the primary nodes.
            zones.sort(key=lambda zone: zone != fleet.placement.zone)
        return zones

    def _update_prices(self) -> None:
        self.chooser.prices |= {zone: self._fleet.spot_price_in(zone) for zone in self._names}


def _outlooks(fleet: Fleet) -> list[ZoneOutlook]:
    spec, home = fleet.spec, fleet.placement.zone
    planned = {zone.name: zone for zone in spec.planned_zones}
    # The plan could not know in which zone the primary nodes would land.
    traffic_price = max((zone.traffic_price for zone in planned.values()), default=0.0)
    # A plan that waits for its best zone would not rather take one that it knows nothing of.
    waits = any(zone.is_fallback for zone in planned.values())
    return [
        replace(
            planned.get(place.zone) or replace(assumed_outlook(place.zone, 0), is_fallback=waits),
            spot_price=fleet.spot_price_in(place.zone),
            traffic_price=traffic_price if spec.size.primary and place.zone != home else 0.0,
        )
        for place in spec.spot_placements(fleet.placement)
    ]


def _first_stakes(fleet: Fleet) -> Stakes:
    """Until a run knows better."""
    spec, plan = fleet.spec, fleet.spec.plan
    return Stakes(
        left_hours=plan.forecast.hours if plan and plan.forecast else spec.max_hours,
        changeover_hours=plan.provisioning.boot_hours
        if plan and plan.provisioning
        else START_HOURS,
        on_demand_price=spec.pools.reserve.machine.on_demand_price,
    )
