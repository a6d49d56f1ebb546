"""Which zone a run asks for spot nodes, and when it leaves one that still has them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.optimizer.markets.reclaims import CAUTIOUS_LOSSES_PER_HOUR, USUAL_WAIT_HOURS
from cumulon.optimizer.policy.availability import RemainingLifetime
from cumulon.plans.provisioning import AvailabilityHazards, ZoneOutlook
from cumulon.tiles.grid import Floats, Mask
from cumulon.tiles.units import SECONDS_PER_HOUR

ASK_HOURS = 5 / SECONDS_PER_HOUR
"""What a refused request for nodes takes. Assumed."""
HORIZON_HOURS = 200.0
MOVE_MARGIN = 1.5
"""A move that nothing forces must save so many times its cost, since the saving is a guess."""
MAX_SLACK_SHARE = 0.25
"""The most of a run's slack that such a move may take."""
WORTH_A_LOOK = 0.02
"""The least fall in price for which it is considered."""
RECENT_HOURS = 1 / 60


def assumed_outlook(zone: str, spot_price: float) -> ZoneOutlook:
    """Of a zone for which there is no history."""
    up, down = CAUTIOUS_LOSSES_PER_HOUR, 1 / USUAL_WAIT_HOURS
    return ZoneOutlook(zone, AvailabilityHazards((0.0, 1.0), (up, up), (down, down)), spot_price)


class Stakes(NamedTuple):
    """What a run has to lose by a move. Times are those of all its spot nodes together."""

    left_hours: Floats | float
    changeover_hours: float
    """New nodes are paid for so long before they work."""
    on_demand_price: float
    """Of a node that would stand in for a spot node."""
    loss_hours: float = 0.0
    """To redo what a loss usually undoes."""
    exposed_hours: Floats | float = 0.0
    """The same for a loss now."""
    slack_hours: Floats | float = math.inf
    """How long the run could wait, and still be in time."""


@lru_cache(64)
def _lifetime_in(spells: AvailabilityHazards) -> RemainingLifetime:
    return RemainingLifetime(spells, HORIZON_HOURS)


class ZonePolicy:
    """Arrays are by (zone, run). A price is one node's, and an age is the time since the zone was
    last known to be empty. Nothing here needs to know which zones have nodes now."""

    def __init__(self, zones: Sequence[ZoneOutlook]) -> None:
        self._lifetimes = [_lifetime_in(zone.spells) for zone in zones]
        self._traffic_prices = np.array([[zone.traffic_price] for zone in zones])

    def costs(self, stakes: Stakes, prices: Floats, ages_hours: Floats) -> Floats:
        """Of an hour of one node's work, with the moves that losses will force. A run asks the
        zones in this order, and takes the first that has nodes."""
        return self._outlook(stakes, prices, ages_hours)[0]

    def worth_a_move(
        self, stakes: Stakes, prices: Floats, ages_hours: Floats, here: Indices, held_share: Floats
    ) -> Mask:
        """The zones for which a run should give up its share of nodes `here`, if they have all.
        The nodes that it lacks count at the on-demand price."""
        costs, held_hours = self._outlook(stakes, prices, ages_hours)
        own = here, np.arange(len(here))
        staying = held_share * costs[own] + (1 - held_share) * stakes.on_demand_price
        # Once either zone is lost, the run would have had to move anyway.
        saving = (staying - costs) * np.minimum(held_hours, held_hours[own])
        move_hours = stakes.changeover_hours + stakes.exposed_hours
        prices = prices + self._traffic_prices
        pays: Mask = (saving > MOVE_MARGIN * costs * move_hours) & self.has_cause_to_move(
            prices[own], prices, held_share
        )
        pays &= move_hours <= MAX_SLACK_SHARE * stakes.slack_hours
        pays[own] = False
        return pays

    @staticmethod
    def has_cause_to_move(price: Floats, other_price: Floats, held_share: Floats) -> Mask:
        """A zone that only looks steadier is none: the move can wait until it is forced."""
        return (other_price < (1 - WORTH_A_LOOK) * price) | (held_share < 1)

    def _outlook(self, stakes: Stakes, prices: Floats, ages_hours: Floats) -> tuple[Floats, Floats]:
        """The costs, and for how much of the work that is left each zone should last."""
        span_hours = np.minimum(np.maximum(stakes.left_hours, ASK_HOURS), HORIZON_HOURS / 2)
        ages = np.minimum(ages_hours, HORIZON_HOURS / 2)
        outlooks = [
            life.outlook(age, span_hours)[0]
            for life, age in zip(self._lifetimes, ages, strict=True)
        ]
        lasts, held_hours = np.swapaxes(outlooks, 0, 1)
        move_hours = stakes.changeover_hours + stakes.loss_hours + ASK_HOURS
        overhead = move_hours * (1 - lasts) / np.maximum(held_hours, 1e-9)
        return (prices + self._traffic_prices) * (1 + overhead), held_hours


class ZoneChooser:
    """The policy for one real cluster, with what it has learnt by asking. Times are hours since its
    launch. The caller keeps `stakes` and `prices` up to date."""

    def __init__(self, zones: Sequence[ZoneOutlook], stakes: Stakes) -> None:
        """Of zones that cost the same, the earlier is asked first."""
        self.stakes, self.prices = stakes, {zone.name: zone.spot_price for zone in zones}
        self._names, self._policy = list(self.prices), ZonePolicy(zones)
        self._empty_hours: dict[str, float] = {}
        self._fallbacks = {zone.name for zone in zones if zone.is_fallback}

    def found_empty(self, zone: str, hours: float) -> None:
        """It refused nodes, or took all back."""
        self._empty_hours[zone] = hours

    def age_hours(self, zone: str, hours: float) -> float:
        return hours - self._empty_hours.get(zone, 0)

    def ranked(self, hours: float, recent_hours: float = RECENT_HOURS) -> list[str]:
        """All zones, in the order in which to ask them. Those that were empty so recently come
        last."""
        costs = self._policy.costs(self.stakes, *self._known(hours))[:, 0]
        names = [self._names[at] for at in costs.argsort(kind="stable")]
        just_empty = {name for name, at in self._empty_hours.items() if hours - at < recent_hours}
        return sorted(names, key=lambda name: name in just_empty)

    def preferred(self, hours: float) -> list[str]:
        """Those that a cluster with no transient node asks for spot nodes, in order."""
        ranked = self.ranked(hours)
        return [name for name in ranked if name not in self._fallbacks] or ranked

    def better_than(self, zone: str, held_share: float, hours: float) -> list[str]:
        """Those to ask for all the nodes, best first, while that share is held in `zone`."""
        here = np.array([self._names.index(zone)]), np.array([held_share])
        pays = self._policy.worth_a_move(self.stakes, *self._known(hours), *here)[:, 0]
        return [name for name in self.ranked(hours) if pays[self._names.index(name)]]

    def _known(self, hours: float) -> tuple[Floats, Floats]:
        prices = np.array([[self.prices[name]] for name in self._names])
        return prices, np.array([[self.age_hours(name, hours)] for name in self._names])
