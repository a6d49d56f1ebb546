"""The paper's market, rebuilt from the little that it published about it."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from cumulon.optimizer.markets.market import PricePaths
from cumulon.tiles.grid import Floats


@dataclass(frozen=True)
class RandomWalkMarket:
    """Demand is a Brownian motion in log price. The price follows it, between a floor and a cap.

    It starts at the floor, so that is the most frequent price, and hit times are Lévy distributed.
    """

    description: str
    instance_type: str
    start_price: float
    price_cap: float
    volatility_per_root_hour: float
    follows_paper: bool = False

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        mean, peak = np.empty((2, len(edges_hours) - 1, count))
        level = np.zeros(count)
        price = self._price(level)
        for interval, hours in enumerate(np.diff(edges_hours)):
            variance = self.volatility_per_root_hour**2 * hours
            move = rng.normal(0, math.sqrt(variance), count)
            # The maximum of a Brownian bridge, drawn exactly.
            rise = (move + np.sqrt(move**2 + 2 * variance * rng.standard_exponential(count))) / 2
            peak[interval] = self._price(level + rise)
            level += move
            before, price = price, self._price(level)
            mean[interval] = (before + price) / 2
        return PricePaths(edges_hours, mean, peak)

    def _price(self, level: Floats) -> Floats:
        prices: Floats = self.start_price * np.exp(level)
        return prices.clip(self.start_price, self.price_cap)


def volatility_for(price_ratio: float, hours: float, probability: float) -> float:
    """The volatility at which the price passes `price_ratio` times its start within `hours`."""
    return math.log(price_ratio) / math.sqrt(hours) / NormalDist().inv_cdf(1 - probability / 2)


EC2_2014 = RandomWalkMarket(
    description=(
        "ec2-2014 is set from the published figures of the Cümülön paper (VLDB 2015), not from a "
        "price history: a random walk from $0.02 an hour that passes a bid of $0.20 within 2 hours "
        "with probability 0.68."
    ),
    instance_type="c1.medium",
    start_price=0.02,
    price_cap=10 * 0.145,
    volatility_per_root_hour=volatility_for(0.20 / 0.02, hours=2, probability=0.68),
    follows_paper=True,
)
