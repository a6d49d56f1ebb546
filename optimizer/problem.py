"""The question that the optimizer answers, checked, and what its answer may not be trusted for."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cumulon.optimizer.billing import Billing
from cumulon.optimizer.machines import Machine
from cumulon.optimizer.markets.fitted import FittedMarket
from cumulon.optimizer.markets.paths import Market
from cumulon.plans.jobs import Gathered
from cumulon.plans.operators.products import Product
from cumulon.plans.template import LoopBlock, Template
from cumulon.tiles.errors import BadValueError, real_number, whole_number
from cumulon.tiles.units import format_count, format_hours

MAX_NODES = 1000
MAX_SIMULATIONS = 200_000
SHORT_RUN_HOURS = 1 / 6
STALE_AFTER = timedelta(days=7)
HISTORY_RUNS = 20
"""A history that holds fewer runs than this, end to end, is called short."""


@dataclass(frozen=True)
class Problem:
    template: Template
    machine: Machine
    market: Market
    billing: Billing
    primary: int
    max_transient: int = 150
    delta: float = 0.05
    sigma: float = 0.9
    simulations: int = 10_000
    seed: int = 0
    tile: int | None = None

    def __post_init__(self) -> None:
        # NumPy's integers pass the check, but would not go into JSON.
        object.__setattr__(self, "primary", whole_number("primary", self.primary, 1, MAX_NODES))
        whole_number("max_transient", self.max_transient, 1, MAX_NODES)
        real_number("delta", self.delta, 0)
        real_number("sigma (a probability)", self.sigma, 0, 1)
        whole_number("simulations", self.simulations, 100, MAX_SIMULATIONS)
        whole_number("seed", self.seed, 0)
        if not self.template.jobs:
            raise BadValueError("the program computes nothing: its outputs are its inputs")

    @property
    def chance_error(self) -> float:
        """The standard error of a simulated chance near `sigma`."""
        return math.sqrt(self.sigma * (1 - self.sigma) / self.simulations)

    def warnings(self, expected_hours: float) -> list[str]:
        market, found = self.market, list(self.template.warnings)
        traded = getattr(market, "instance_type", "")
        if traded and traded.lower() != self.machine.name.lower():
            found.append(
                f"The spot prices are those of {traded}, but the machine is {self.machine.name}."
            )
        if isinstance(market, FittedMarket):
            if datetime.now(UTC) - market.end > STALE_AFTER:
                found.append(
                    f"The history ends on {market.end:%Y-%m-%d}; today's prices may be different."
                )
            if market.ends_in_spike:
                found.append(
                    "The history ends in a price spike of unknown length. Plan again after it."
                )
            if not market.spikes:
                found.append(
                    "The history has no price spike, so the simulation has none. "
                    "That does not prove that none will come."
                )
            if market.history_hours < HISTORY_RUNS * expected_hours:
                found.append(
                    f"The history covers {format_hours(market.history_hours)}, which is short for "
                    f"a run of {format_hours(expected_hours)}: the risk may be higher than stated."
                )
        if expected_hours < SHORT_RUN_HOURS:
            found.append(
                f"The run takes only {format_hours(expected_hours)}. Start-up time and minimum "
                "charges are not priced, and may outweigh any saving."
            )
        steps = (visit.step for job in self.template.jobs for visit in job.visits)
        products = (s for s in steps if isinstance(s.op, Gathered) and isinstance(s.op.op, Product))
        if any(product.dtype.kind in "iu" and product.dtype.itemsize > 2 for product in products):
            found.append(
                "Integer products are priced as real ones. With entries above about a million, "
                "they take up to ten times as long."
            )
        if any(density is not None for density in self.template.densities):
            found.append(
                "Sparse matrices are priced as if their entries were spread evenly. A few very "
                "full rows or columns make a run longer."
            )
        return list(dict.fromkeys([*found, *map(_loop_warning, self.template.loops)]))


def _loop_warning(loop: LoopBlock) -> str:
    count = format_count(loop.expected_iter, "iteration")
    priced = f"The loop at {loop.origin} is priced at {count}"
    if loop.expected_iter < loop.max_iter:
        return f"{priced}, its expected_iter. It may take up to {loop.max_iter:,}, and cost more."
    hint = "" if loop.verdict is None else " Give expected_iter if it converges sooner."
    return f"{priced}, its max_iter.{hint}"
