"""The pools of a history that a replayed run may use, and what the run knows of them."""

import math
from dataclasses import dataclass

import numpy as np

from cumulon.optimizer.markets.histories.evidence import histories_of
from cumulon.optimizer.markets.market import NO_BID, PricePaths, Traits
from cumulon.optimizer.markets.recording import Recording
from cumulon.optimizer.simulation.offers import ZoneOffers
from cumulon.optimizer.simulation.outlook import fit_provisioning
from cumulon.plans.plan import Plan
from cumulon.plans.provisioning import Provisioning, SpotPool, ZoneOutlook
from cumulon.plans.resources import Machine
from cumulon.runtime.autoscale.replay import Replay
from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Floats

SPELL_STEPS = 10_000


@dataclass(frozen=True, eq=False)
class ReplayedPool:
    """Times are hours from the run's start."""

    zone: str
    profile: Machine | None
    """None for the cluster's own type, or for one that the plan does not know."""
    recording: Recording
    start_hours: float
    bid: float
    price_scale: float
    """From the recording's prices to the run's."""

    def between(self, edges_hours: Floats) -> tuple[Floats, Floats]:
        """For each interval: the share of spot nodes that last through it, and what one costs an
        hour. Past the history's end there are none."""
        edges, recording = self.start_hours + edges_hours, self.recording
        paid, highest, least = recording.between(edges[:-1], edges[1:])
        shares = least * (highest <= self.bid) * (edges[1:] <= recording.end_hours)
        prices = paid / np.diff(edges)
        if recording.has_prices:
            prices = np.minimum(prices, self.bid)
        return shares, self.price_scale * prices

    def price_at(self, hours: float) -> float:
        at = self.recording.record_at(np.array(self.start_hours + hours))
        return self.price_scale * float(self.recording.prices[at])

    @property
    def usual_price(self) -> float:
        return self.price_scale * self.recording.price_quantile(0.5)


class ReplayedMarket:
    def __init__(
        self, replay: Replay, plan: Plan | None, has_primary: bool, spot_price: float
    ) -> None:
        """`spot_price` is for the cluster's own type, where nothing gives another."""
        self._replay, self._plan, self._spot_price = replay, plan, spot_price
        self._histories = histories_of(replay.histories)
        known = plan.provisioning.zones if plan and plan.provisioning else ()
        self._known = {zone.name: zone for zone in known}
        chosen = self._planned_pools()
        if is_unplanned := not chosen:
            chosen = {at: each.instance_type for at, each in enumerate(self._histories)}
        if plan and has_primary:
            # Nobody has priced the traffic between its primary nodes and any other zone.
            home = self._histories[replay.joint.best if is_unplanned else next(iter(chosen))].zone
            zones = {home} if is_unplanned else {home, *self._known}
            chosen = {at: name for at, name in chosen.items() if self._histories[at].zone in zones}
        self.pools = [self._pool(at, name) for at, name in chosen.items()]
        """In the plan's order."""

    @cached_property
    def outlooks(self) -> dict[str, ZoneOutlook]:
        """The plan's own, or else fitted to the whole history."""
        found = {}
        for at, zone in enumerate(dict.fromkeys(pool.zone for pool in self.pools)):
            if known := self._known.get(zone):
                found[zone] = known
            else:
                spells = (self.fitted.zones[at] if self.fitted.zones else self.fitted).spells
                price = min(pool.usual_price for pool in self.pools_in(zone))
                found[zone] = ZoneOutlook(zone, spells, price)
        return found

    def pools_in(self, zone: str) -> list[ReplayedPool]:
        return [pool for pool in self.pools if pool.zone == zone]

    @cached_property
    def fitted(self) -> Provisioning:
        """What a plan would know of these pools, had the whole history been its only future."""
        end_hours = math.nextafter(self._replay.histories.end_hours, 0)
        edges = np.linspace(0, end_hours, SPELL_STEPS + 1)
        by_pool = [pool.between(edges - self._replay.start_hours) for pool in self.pools]
        shares, prices = np.stack(by_pool, axis=-1)[..., None]
        traits = Traits(pools=tuple(SpotPool(pool.zone, "") for pool in self.pools))
        offers = ZoneOffers.of(PricePaths(edges, prices, prices, shares), traits, NO_BID, False)
        return fit_provisioning(offers, edges, traits)

    def _planned_pools(self) -> dict[int, str]:
        """The histories that the plan asks for, best first, each with its type. One of no stated
        type stands for the first that the plan has in its zone."""
        if (plan := self._plan) is None:
            return {}
        own = plan.transient_machine or plan.machine
        wanted = [(pool.zone, pool.machine) for pool in plan.pools]
        if not wanted:
            best = self._histories[self._replay.joint.best]
            zones = self._known or [each.zone for each in (best, *self._histories)]
            wanted = [(zone, own) for zone in zones]
        found: dict[int, str] = {}
        for zone, name in wanted:
            for at, each in enumerate(self._histories):
                if each.zone == zone and each.instance_type.lower() in ("", name.lower()):
                    found.setdefault(at, name)
        return found

    def _pool(self, at: int, name: str) -> ReplayedPool:
        replay, plan, zone = self._replay, self._plan, self._histories[at].zone
        recordings, others = replay.joint.recordings, plan.pool_profiles if plan else ()
        profile = next((each for each in others if each.name.lower() == name.lower()), None)
        own = plan.profiles[-1] if plan and plan.profiles else None
        if not recordings[at].has_prices:
            scale = self._known[zone].spot_price if zone in self._known else self._spot_price
            scale *= _price_ratio(profile, own) if profile and own else 1
        elif own:
            scale = 1
        else:
            # The nodes' own price is unknown, so the history's says only which pool is cheaper.
            scale = self._spot_price / min(each.price_quantile(0.5) for each in recordings)
        bid = replay.bid_for(plan, recordings[at])
        return ReplayedPool(zone, profile, recordings[at], replay.start_hours, bid, scale)


def _price_ratio(machine: Machine, other: Machine) -> float:
    if machine.spot_price and other.spot_price:
        return machine.spot_price / other.spot_price
    return machine.on_demand_price / other.on_demand_price
