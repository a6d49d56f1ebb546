"""Markets in which the provider takes nodes back when it needs them, whatever the bid."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.fitted import NO_RECLAIMS
from cumulon.optimizer.markets.market import Market, Overlay, PricePaths, Traits
from cumulon.optimizer.markets.survival import Survival
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import HOURS_PER_MONTH, format_hours

GROUPS = 4
JOINT_LOSS_CHANCE = 0.5
"""Nodes are lost a quarter at a time, and each quarter goes with the first with this chance."""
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

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        prices = np.broadcast_to(self.start_price, (len(edges_hours) - 1, count))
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

    def cautions(self, run_hours: float) -> list[str]:
        found = [each for each in super().cautions(run_hours) if each != NO_RECLAIMS]
        if (seen := self.survival.losses - 1) < 20:
            found.append(f"The hazard rests on few reclaims: {seen:g}.")
        return found

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        paths = PricePaths(*self.market.sample(edges_hours, count, rng))
        groups = self._groups
        frailties = np.tile(self.survival.frailties(count, rng), groups)
        is_up, ends = np.ones(groups * count, bool), self.survival.draw(frailties, rng)
        leaders = np.arange(groups)[:, None] * (rng.random((groups, count)) >= JOINT_LOSS_CHANCE)
        followed = leaders * count + np.arange(count)
        capacity = np.empty((len(edges_hours) - 1, count))
        for interval, stop in enumerate(edges_hours[1:]):
            lasts = is_up & (ends >= stop)
            while len(turning := np.flatnonzero(ends < stop)):
                is_up[turning] ^= True
                lives = self.survival.draw(frailties[turning], rng)
                waits = rng.exponential(self.wait_hours, len(turning))
                # No more than a few turns an interval can show, so shorter ones are not drawn.
                least = (stop - edges_hours[interval]) / 8
                ends[turning] += np.where(is_up[turning], lives, np.maximum(waits, least))
            capacity[interval] = lasts[followed].mean(axis=0)
        known = 1 if paths.capacity is None else paths.capacity
        return paths._replace(capacity=capacity * known)


class CautiousMarket(Reclaiming):
    """Stands for any rate of losses from the `usual` one up to the cautious one."""

    def __init__(self, market: Market, usual: Survival, wait_hours: float) -> None:
        harshest = Survival.at_rate(CAUTIOUS_LOSSES_PER_HOUR).capped(usual.cap_hours)
        super().__init__(market, harshest, wait_hours, groups=1)
        self.calmer = Reclaiming(market, usual, wait_hours)
        rate = np.format_float_positional(usual.rate_per_hour, 1, fractional=False, trim="-")
        self.description += (
            " That rate is assumed, for want of a history. The figures are for it, and the plan "
            "keeps its promise down to "
            + (f"the Spot Advisor's {rate} an hour." if float(rate) else "no losses at all.")
        )
