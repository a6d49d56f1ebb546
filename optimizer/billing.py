"""How time on a machine becomes dollars."""

from typing import Protocol, runtime_checkable

import numpy as np

from cumulon.optimizer.markets.paths import Floats, PricePaths
from cumulon.tiles.errors import BadValueError


@runtime_checkable
class Billing(Protocol):
    description: str

    def on_demand_cost(self, price: float, hours: Floats) -> Floats:
        """What one on-demand node costs, for each of the durations."""

    def spot_costs(self, paths: PricePaths) -> Floats:
        """What one spot node has cost at each (edge, trace). It grows linearly between edges."""


class Fractional:
    description = "Every node is billed for exactly the time used; spot nodes at the market price."

    def on_demand_cost(self, price: float, hours: Floats) -> Floats:
        return price * hours

    def spot_costs(self, paths: PricePaths) -> Floats:
        costs = np.zeros((len(paths.edges_hours), paths.mean.shape[1]))
        np.multiply(paths.mean, np.diff(paths.edges_hours)[:, None], out=costs[1:])
        return np.cumsum(costs, axis=0, out=costs)


RULES: dict[str, Billing] = {"fractional": Fractional()}


def find_billing(billing: Billing | str) -> Billing:
    if isinstance(billing, Billing):
        return billing
    if str(billing) not in RULES:
        raise BadValueError(f"unknown billing {billing!r}: choose from {', '.join(RULES)}")
    return RULES[billing]
