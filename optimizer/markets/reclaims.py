"""Markets in which the provider takes nodes back when it needs them, whatever the bid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.fitted import NO_RECLAIMS
from cumulon.optimizer.markets.market import Indices, Market, Overlay, PricePaths, Traits
from cumulon.optimizer.markets.survival import Survival
from cumulon.plans.provisioning import SpotPool
from cumulon.plans.resources import Machine
from cumulon.tiles.grid import Floats, Mask
from cumulon.tiles.units import HOURS_PER_MONTH, format_hours

GROUPS = 4
JOINT_LOSS_CHANCE = 0.5
"""Nodes are lost a quarter at a time, and each quarter goes with the first with this chance."""
REGION_SHARE, ZONE_SHARE = 0.6, 0.2
"""Of a pool's losses, those that take all pools of its region, and all of its zone. Zones in real
traces have correlations of 0.25 to 0.6."""
USUAL_BOOT_HOURS = 3 / 60
USUAL_WAIT_HOURS = 0.5
CAUTIOUS_LOSSES_PER_HOUR = 0.05
"""Of a whole pool, where nothing is known but the Spot Advisor's monthly average."""


class Cloud(NamedTuple):
    billing: str
    rule: str


CLOUDS = {
    "aws": Cloud("aws", "AWS: a maximum price does not protect a node, so there is no bid."),
    "gcp": Cloud("gcp", "Google Cloud: there is no bid."),
    "azure": Cloud("per-second:5m", "Azure: with no maximum price, only capacity evicts."),
}


def advised_survival(monthly_loss: float) -> Survival:
    return Survival.at_rate(-math.log1p(-monthly_loss) / HOURS_PER_MONTH)


@dataclass(frozen=True)
class FlatPrice:
    description: str
    start_price: float
    boot_hours: float
    billing: str = "fractional"
    instance_type: str = ""
    zone: str = ""
    has_bidding: bool = False
    has_extras: bool = True
    pools: tuple[SpotPool, ...] = ()
    pool_prices: tuple[float, ...] = ()
    stand_ins: tuple[Machine, ...] = ()

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        each = np.array(self.pool_prices)[:, None] if self.pools else np.array([self.start_price])
        prices = np.broadcast_to(each, (len(edges_hours) - 1, *each.shape[:-1], count))
        return PricePaths(edges_hours, prices, prices)


class Reclaiming(Overlay):
    """Adds random reclaims to a market. A node's age counts from when capacity came back."""

    def __init__(
        self, market: Market, survival: Survival, wait_hours: float, groups: int = GROUPS
    ) -> None:
        super().__init__(market)
        self.survival, self.wait_hours, self._groups = survival, wait_hours, groups
        company = "often with others" if groups > 1 else "with all the others"
        self.spell_hours = min(Traits.of(market).spell_hours, survival.usual_hours / 2)
        self.description += (
            f" A node is reclaimed {survival.rate_per_hour:.3g} times an hour on average"
            + (f", and at {format_hours(cap)}" if (cap := survival.cap_hours) < np.inf else "")
            + f", {company}. The wait for capacity is taken as {format_hours(wait_hours)}."
        )
        self._pools = Traits.of(market).pools
        self.description += self._assumptions()

    def _assumptions(self) -> str:
        if not (zones := {pool.zone for pool in self._pools}):
            return ""
        correlations = [f"{REGION_SHARE:g} between zones"] * (len(zones) > 1)
        if len(zones) < len(self._pools):
            correlations.append(f"{REGION_SHARE + ZONE_SHARE:g} within a zone")
        return (
            f" Such losses of the {len(self._pools)} pools are taken to have a correlation of "
            f"{', and '.join(correlations)}."
        )

    def cautions(self, run_hours: float) -> list[str]:
        found = [each for each in super().cautions(run_hours) if each != NO_RECLAIMS]
        if (seen := self.survival.losses - 1) < 20:
            found.append(f"The hazard rests on few reclaims: {seen:g}.")
        return found

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        paths = PricePaths(*self.market.sample(edges_hours, count, rng))
        zones = np.unique([pool.zone for pool in self._pools], return_inverse=True)[1]
        # The causes of loss: each pool's own, then any that its zone and its region share.
        pools, shares = max(len(zones), 1), np.ones(1)
        if self._pools:
            own_share = 1 - REGION_SHARE - ZONE_SHARE
            shares = np.repeat([own_share, ZONE_SHARE, REGION_SHARE], [pools, zones.max() + 1, 1])
        # The least that holds a share exactly, since many pools take much memory.
        dtype = bool if self._groups == 1 else np.float32
        capacity: Floats = np.empty((len(edges_hours) - 1, pools, count), dtype)
        for interval, lasts in enumerate(self._lasting(edges_hours, shares, pools, count, rng)):
            own = lasts[:pools] & lasts[pools + zones] & lasts[-1] if self._pools else lasts
            capacity[interval] = own.sum(axis=1, dtype=np.uint8)
        if self._groups > 1:
            capacity /= self._groups
        capacity = capacity.reshape(paths.mean.shape)
        return paths._replace(
            capacity=capacity if paths.capacity is None else capacity * paths.capacity
        )

    def _lasting(
        self, edges_hours: Floats, shares: Floats, pools: int, count: int, rng: np.random.Generator
    ) -> Iterator[Mask]:
        """For each interval, by (cause, group, trace): whether the nodes last through it. Each
        cause has its share of the hazard. The first `pools` also have any cap on a node's life."""
        shape = len(shares), self._groups, count
        frailties = np.broadcast_to(
            shares[:, None, None] * self.survival.frailties(count, rng), shape
        ).ravel()
        caps_hours = np.where(np.arange(len(shares)) < pools, self.survival.cap_hours, np.inf)
        uncapped = self.survival.capped(math.inf)

        def lives(at: Indices) -> Floats:
            cap_hours = caps_hours[at // (self._groups * count)]
            return np.minimum(uncapped.draw(frailties[at], rng), cap_hours)

        is_up, ends = np.ones(len(frailties), bool), lives(np.arange(len(frailties)))
        is_alone = rng.random(shape) >= JOINT_LOSS_CHANCE
        for start, stop in pairwise(edges_hours.tolist()):
            turning = np.flatnonzero(ends < stop)
            lasts = is_up.copy()
            lasts[turning] = False
            while len(turning):
                is_up[turning] ^= True
                lived, waits = lives(turning), rng.exponential(self.wait_hours, len(turning))
                # No more than a few turns an interval can show, so shorter ones are not drawn.
                waits = np.maximum(waits, (stop - start) / 8)
                ends[turning] += np.where(is_up[turning], lived, waits)
                turning = turning[ends[turning] < stop]
            own = lasts.reshape(shape)
            yield (own & is_alone) | (own[:, :1] & ~is_alone) if self._groups > 1 else own


class CautiousMarket(Reclaiming):
    """Stands for any rate of losses from the `usual` one up to the cautious one."""

    def __init__(self, market: Market, usual: Survival, wait_hours: float) -> None:
        harshest = Survival.at_rate(CAUTIOUS_LOSSES_PER_HOUR).capped(usual.cap_hours)
        super().__init__(market, harshest, wait_hours, groups=1)
        self.calmer = Reclaiming(market, usual, wait_hours)
        rate = np.format_float_positional(usual.rate_per_hour, 1, fractional=False, trim="-")
        self.description += (
            " The rate of losses is assumed, because no history of this market was given. The "
            "figures are for that rate. A plan with spot nodes must also pass its checks if "
            "losses are rarer, down to "
            + (f"the {rate} an hour of AWS's Spot Advisor." if float(rate) else "none at all.")
        )
