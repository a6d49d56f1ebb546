"""What the instances have cost, by our own clock. EC2's invoice comes hours later."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

from cumulon.optimizer.usage import AWS_PRICES, Bill, NodeTime, Usage, make_bill
from cumulon.plans.resources import NodePool
from cumulon.tiles.units import SECONDS_PER_HOUR

MINIMUM_SECONDS = 60


def hourly_bill(pools: Iterable[NodePool], disk_gb: int, spot_price: float = 0) -> Bill[float]:
    return make_bill(Usage([NodeTime(p, 1.0, spot_price) for p in pools], disk_gb), AWS_PRICES)


@dataclass
class MeteredInstance:
    pool: NodePool
    """With a count of 1."""
    began: float
    ended: float | None = None


class Meter:
    """Records how long each instance runs. It has no clock: times are given, in seconds."""

    def __init__(self, spot_price: float, disk_gb: int) -> None:
        self.instances: dict[str, MeteredInstance] = {}
        self.spot_prices = {0.0: spot_price}
        """Each holds from its time on."""
        self._disk_gb = disk_gb

    @property
    def spot_price(self) -> float:
        return self.spot_prices[max(self.spot_prices)]

    @property
    def living(self) -> list[str]:
        return [name for name, each in list(self.instances.items()) if each.ended is None]

    def begin(self, name: str, pool: NodePool, now: float) -> None:
        self.instances[name] = MeteredInstance(replace(pool, count=1), now)

    def end(self, name: str, now: float) -> None:
        if (instance := self.instances.get(name)) and instance.ended is None:
            instance.ended = now

    def hourly_cost(self, *added: NodePool) -> float:
        """Of the living instances, and of any that are about to be added."""
        pools = [self.instances[name].pool for name in self.living]
        return hourly_bill([*pools, *added], self._disk_gb, self.spot_price).total

    def usage(self, now: float) -> Usage[float]:
        """Each instance's time, of at least a minute, is cut where the spot price changes."""
        prices, node_times = self.spot_prices, []
        periods = list(pairwise([*sorted(prices), math.inf]))
        for each in list(self.instances.values()):
            ended = max(now if each.ended is None else each.ended, each.began + MINIMUM_SECONDS)
            for start, stop in periods:
                if (seconds := min(stop, ended) - max(start, each.began)) > 0:
                    node_times.append(
                        NodeTime(each.pool, seconds / SECONDS_PER_HOUR, prices[start])
                    )
        return Usage(node_times, self._disk_gb)

    def bill(self, now: float) -> Bill[float]:
        return make_bill(self.usage(now), AWS_PRICES)
