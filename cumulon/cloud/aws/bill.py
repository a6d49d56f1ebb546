"""What the instances have cost, by our own clock. EC2's invoice comes hours later."""

from dataclasses import dataclass
from itertools import pairwise

from cumulon.tiles.units import HOURS_PER_MONTH, SECONDS_PER_HOUR

MINIMUM_SECONDS = 60
DISK_PRICE_PER_GB_MONTH = 0.08
ADDRESS_PRICE = 0.005
"""List prices in us-east-1 of a gp3 disk and, for an hour, of a public IPv4 address."""


def extras_price(disk_gb: int) -> float:
    """Of one node, for an hour."""
    return disk_gb * DISK_PRICE_PER_GB_MONTH / HOURS_PER_MONTH + ADDRESS_PRICE


@dataclass
class Tenure:
    price: float | None
    """None for a spot instance."""
    began: float
    ended: float | None = None

    def billed_until(self, now: float) -> float:
        return max(now if self.ended is None else self.ended, self.began + MINIMUM_SECONDS)


class Meter:
    """By the second. It has no clock: times are given, in seconds."""

    def __init__(self, spot_price: float, extras_price: float) -> None:
        self.tenures: dict[str, Tenure] = {}
        self.spot_prices = {0.0: spot_price}
        """Each holds from its time on."""
        self.extras_price = extras_price

    @property
    def spot_price(self) -> float:
        return self.spot_prices[max(self.spot_prices)]

    @property
    def living(self) -> list[str]:
        return [name for name, tenure in list(self.tenures.items()) if tenure.ended is None]

    @property
    def hourly_cost(self) -> float:
        prices = [self.tenures[name].price or self.spot_price for name in self.living]
        return sum(prices) + len(prices) * self.extras_price

    def end(self, name: str, now: float) -> None:
        if (tenure := self.tenures.get(name)) and tenure.ended is None:
            tenure.ended = now

    def costs(self, now: float) -> dict[str, float]:
        on_demand = spot = seconds = 0.0
        prices = self.spot_prices
        spells = list(pairwise([*sorted(prices), float("inf")]))
        for tenure in list(self.tenures.values()):
            began, ended = tenure.began, tenure.billed_until(now)
            seconds += ended - began
            if tenure.price is None:
                spot += sum(prices[a] * max(min(b, ended) - max(a, began), 0) for a, b in spells)
            else:
                on_demand += tenure.price * (ended - began)
        costs = {
            "on_demand_cost": on_demand / SECONDS_PER_HOUR,
            "spot_cost": spot / SECONDS_PER_HOUR,
            "disk_and_address_cost": seconds * self.extras_price / SECONDS_PER_HOUR,
        }
        return {"cost": sum(costs.values())} | costs
