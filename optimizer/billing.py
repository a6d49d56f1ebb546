"""Billing rules: how a provider rounds and charges a node's time."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from cumulon.optimizer.durations import parse_hours
from cumulon.optimizer.markets.market import PricePaths
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import SECONDS_PER_HOUR, format_hours

ROUNDING = 1e-12
"""A time that passes a whole unit by this share of it does so only by rounding."""


@runtime_checkable
class Billing(Protocol):
    """A billing rule. Pass your own as `billing` to `optimize`.

    A rule may also have `unit_hours`, if its bills jump at each multiple of that time, and
    `pays_bid = True`, if its `paths` should hold the bid instead of the market's prices.

    Examples
    --------
    >>> class WithTax:
    ...     description = "The time used, plus 20% of tax."
    ...
    ...     def on_demand_cost(self, price, hours):
    ...         return 1.2 * price * hours
    ...
    ...     def spot_costs(self, paths, reclaimed):
    ...         steps = paths.mean * np.diff(paths.edges_hours)[:, None]
    ...         return 1.2 * np.vstack([0 * steps[:1], steps.cumsum(axis=0)])
    >>> isinstance(WithTax(), cm.Billing)
    True
    """

    @property
    def description(self) -> str:
        """Reports repeat it."""

    def on_demand_cost(self, price: float, hours: Floats) -> Floats:
        """The dollars for one on-demand node at `price` an hour, for each of the `hours`."""

    def spot_costs(self, paths: PricePaths, reclaimed: bool) -> Floats:
        """What one spot node costs if it is reclaimed, or else released, at each (edge, trace)."""


class Fractional:
    description = "Every node is billed for exactly the time used; spot nodes at the market price."

    def on_demand_cost(self, price: float, hours: Floats) -> Floats:
        return price * hours

    def spot_costs(self, paths: PricePaths, reclaimed: bool) -> Floats:
        return _running_total(paths.mean * np.diff(paths.edges_hours)[:, None])


class PayBid(Fractional):
    description = "Every node is billed for exactly the time used; spot nodes at the bid."
    pays_bid = True


@dataclass(frozen=True)
class PerSecond:
    minimum_hours: float = 1 / 60
    waived_hours: float = 0
    """A spot node that the provider reclaims sooner than this costs nothing."""

    @property
    def description(self) -> str:
        seconds = self.minimum_hours * SECONDS_PER_HOUR
        waiver = f" One that is reclaimed within {format_hours(self.waived_hours)} is free."
        return (
            f"Every node is billed by the second, for at least {seconds:g} s; "
            f"spot nodes at the market price.{waiver if self.waived_hours else ''}"
        )

    def waives(self, reclaimed_after_hours: Any) -> Any:
        return reclaimed_after_hours < self.waived_hours

    def on_demand_cost(self, price: float, hours: Floats) -> Floats:
        return price * np.maximum(
            _units_begun(hours * SECONDS_PER_HOUR) / SECONDS_PER_HOUR, self.minimum_hours
        )

    def spot_costs(self, paths: PricePaths, reclaimed: bool) -> Floats:
        costs = Fractional().spot_costs(paths, reclaimed)
        # The rest of the minimum is charged at the last price.
        unused_hours = np.maximum(self.minimum_hours - paths.edges_hours[1:], 0)
        costs[1:] += unused_hours[:, None] * paths.mean
        costs[reclaimed & self.waives(paths.edges_hours)] = 0
        return costs


class Hourly:
    description = (
        "Every hour begun is billed whole; a spot node's at the price when that hour begins. The "
        "hour in which a spot node is reclaimed is free."
    )
    unit_hours = 1.0

    def on_demand_cost(self, price: float, hours: Floats) -> Floats:
        return price * _units_begun(hours)

    def spot_costs(self, paths: PricePaths, reclaimed: bool) -> Floats:
        edges = paths.edges_hours
        begun = _units_begun(edges)
        costs = _running_total(paths.mean * np.diff(begun)[:, None])
        if reclaimed:
            # Each edge is charged as the last one before its own hour began.
            whole = np.floor(edges * (1 + ROUNDING))
            costs = costs[np.searchsorted(begun, whole, side="right") - 1]
        return costs


def _units_begun(units: Floats) -> Floats:
    begun: Floats = np.ceil(units * (1 - ROUNDING))
    return begun


def _running_total(steps: Floats) -> Floats:
    totals = np.zeros((len(steps) + 1, steps.shape[1]))
    for row, step in enumerate(steps):
        # Much faster than cumsum down the columns.
        np.add(totals[row], step, out=totals[row + 1])
    return totals


AWS_BILLING = PerSecond(waived_hours=1)
RULES: dict[str, Billing] = {
    "fractional": Fractional(),
    "per-second": PerSecond(),
    "aws": AWS_BILLING,
    "gcp": PerSecond(waived_hours=1 / 60),
    "hourly": Hourly(),
    "pay-bid": PayBid(),
}


def find_billing(billing: Billing | str) -> Billing:
    """`per-second:5m` sets that rule's minimum."""
    if isinstance(billing, Billing):
        return billing
    name, colon, minimum = str(billing).strip().lower().partition(":")
    if colon and name == "per-second":
        return PerSecond(parse_hours("the minimum of per-second billing", minimum))
    if colon or name not in RULES:
        raise BadValueError(f"unknown billing {billing!r}: choose from {', '.join(RULES)}")
    return RULES[name]
