"""Where each of many simulated runs has its spot nodes, and what it has learnt by asking."""

from collections.abc import Callable, Sequence

import numpy as np

from cumulon.optimizer.markets.market import Indices
from cumulon.optimizer.policy.zones import ASK_HOURS, Stakes, ZonePolicy
from cumulon.optimizer.simulation.offers import ZoneOffers, whole_nodes
from cumulon.plans.provisioning import ZoneOutlook
from cumulon.tiles.grid import Floats, Mask


class ZoneTracker:
    """A run does not see which zones have nodes. It asks them in the order of its policy."""

    def __init__(
        self,
        offers: ZoneOffers,
        edges_hours: Floats,
        zones: Sequence[ZoneOutlook],
        wanted: int,
        rounding: Floats,
    ) -> None:
        """`zones` are those that the runs may use. A share of the `wanted` nodes is rounded down
        after the trace's `rounding` is added."""
        self._offers, self._edges_hours, self._policy = offers, edges_hours, ZonePolicy(zones)
        self._wanted, self._rounding = wanted, rounding
        self._rows = np.array([offers.zones.index(zone.name) for zone in zones])
        self._traffic_prices = np.array([zone.traffic_price for zone in zones])
        self._is_fallback = np.array([[zone.is_fallback] for zone in zones])
        self._zone = np.zeros(len(rounding), np.intp)
        self._places = self._rows[self._zone] * len(rounding) + np.arange(len(rounding))
        self._empty_hours = np.zeros((len(zones), len(rounding)))
        self._has_traffic, self.interval = self._traffic_prices.any(), 0

    @property
    def traffic_prices(self) -> Floats | float:
        """By run."""
        return self._traffic_prices[self._zone] if self._has_traffic else 0.0

    def here(self, at: Indices | slice = slice(None)) -> tuple[Floats, Floats, Floats]:
        """In each run's zone: the nodes that can be had, those that last, and their price."""
        offers, places = self._offers, self._places[at]
        offered = lasting = self._nodes(offers.shares[self.interval].take(places), at)
        if offers.lasting_shares is not offers.shares:
            lasting = self._nodes(offers.lasting_shares[self.interval].take(places), at)
        return offered, lasting, offers.prices[self.interval].take(places).astype(float)

    def would_give(self, at: Indices, has_reserve: Mask, least_nodes: int) -> Mask:
        """Whether `ask` would find a zone for each run."""
        return np.asarray(self._answers(at, has_reserve, least_nodes)[1].any(axis=0))

    def ask(
        self,
        at: Indices,
        stakes: Callable[[Indices], Stakes],
        has_reserve: Mask,
        least_nodes: int = 1,
    ) -> tuple[Indices, Floats]:
        """These runs hold no spot nodes, and each goes to the first zone that gives it some.
        Returns those that find one, and the time that their refusals took."""
        is_asked, gives = self._answers(at, has_reserve, least_nodes)
        hours, finds = self._edges_hours[self.interval], gives.any(axis=0)
        if not finds.all():
            self._note_empty(at[~finds], is_asked[:, ~finds], hours)
            at, is_asked, gives = at[finds], is_asked[:, finds], gives[:, finds]
        if not len(at):
            return at, np.zeros(0)
        every = np.arange(len(at))
        own, costs = (self._zone[at], every), self._policy.costs(stakes(at), *self._known(at))
        zone = np.where(gives, costs, np.inf).argmin(axis=0)
        is_refused = is_asked & ~gives & (costs <= costs[zone, every])
        # A zone that has just taken the nodes back need not be asked.
        is_refused[own] = False
        asking_hours = ASK_HOURS * is_refused.sum(axis=0)
        is_refused[own] = ~gives[own]
        self._note_empty(at, is_refused, hours)
        self._go(at, zone)
        return at, asking_hours

    def may_gain(self, held: Floats, prices: Floats) -> Mask:
        """Elsewhere `move` would change nothing."""
        lowest = self._offers.lowest_prices[self.interval]
        return self._policy.has_cause_to_move(
            prices + self.traffic_prices, lowest, held / self._wanted
        )

    def move(self, at: Indices, held: Floats, stakes: Stakes) -> Indices:
        """Of these runs, which hold so many nodes, those that leave for a better zone."""
        known = self._known(at)
        is_better = self._policy.worth_a_move(stakes, *known, self._zone[at], held / self._wanted)
        if not is_better.any():
            return at[:0]
        is_better &= self._nodes(self._in_all_zones(self._offers.shares, at), at) >= self._wanted
        zone = np.where(is_better, self._policy.costs(stakes, *known), np.inf).argmin(axis=0)
        moves = is_better.any(axis=0)
        self._go(at[moves], zone[moves])
        return at[moves]

    def _answers(self, at: Indices, has_reserve: Mask, least_nodes: int) -> tuple[Mask, Mask]:
        """By (zone, run): whether the run may ask the zone, and whether it then gets nodes."""
        nodes = self._nodes(self._in_all_zones(self._offers.shares, at), at)
        is_asked = has_reserve | ~self._is_fallback
        gives = is_asked & (nodes >= least_nodes)
        if has_reserve.any():
            # Such a run asks everywhere for all its nodes, and only then its own zone for a part.
            has_all = nodes >= self._wanted
            is_own = np.arange(len(nodes))[:, None] == self._zone[at]
            gives &= ~has_reserve | has_all | (is_own & ~has_all.any(axis=0))
        return is_asked, gives

    def _note_empty(self, at: Indices, is_empty: Mask, hours: float) -> None:
        self._empty_hours[:, at] = np.where(is_empty, hours, self._empty_hours[:, at])

    def _go(self, at: Indices, zone: Indices) -> None:
        self._zone[at], self._places[at] = zone, self._rows[zone] * len(self._zone) + at

    def _known(self, at: Indices) -> tuple[Floats, Floats]:
        ages_hours = self._edges_hours[self.interval] - self._empty_hours[:, at]
        return self._in_all_zones(self._offers.prices, at), ages_hours

    def _in_all_zones(self, values: Floats, at: Indices) -> Floats:
        found: Floats = values[self.interval][self._rows[:, None], at]
        return found

    def _nodes(self, shares: Floats, at: Indices | slice) -> Floats:
        return whole_nodes(shares, self._wanted, self._rounding[at])
