"""The question that the optimizer answers, checked."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cumulon.optimizer.billing import Billing
from cumulon.optimizer.markets.market import Market, Traits
from cumulon.optimizer.model.timeline import make_timeline
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.optimizer.usage import PriceList
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError, TooLargeError, real_number, whole_number

MAX_NODES = 1000
MAX_SIMULATIONS = 200_000
MAX_JOBS = 3000
NO_TIME_HOURS = 1e-9
"""Stands for zero in a duration that is used as a divisor."""
RISK_TOLERANCE = 0.005
ONE_IN_A_THOUSAND = 3.1
"""The standard errors that a normal estimate exceeds once in a thousand times."""


@dataclass(frozen=True)
class Problem:
    template: Template
    machines: tuple[Machine, ...]
    market: Market
    billing: Billing
    primary: int | None = None
    deadline_hours: float | None = None
    """From the command that starts the run."""
    transient_machine: Machine | None = None
    """By default, the primary nodes' own."""
    max_delay_hours: float | None = None
    policy: StorePolicy = DEFAULT_POLICY
    max_transient: int = 150
    delta: float = 0.05
    sigma: float = 0.9
    simulations: int = 10_000
    seed: int = 0
    tile: int | None = None
    thorough: bool = False
    one_bid: bool = False
    notes: tuple[str, ...] = ()
    """Warnings that came with the inputs."""

    def __post_init__(self) -> None:
        if self.primary is None and self.deadline_hours is None:
            raise BadValueError(
                "give the number of primary nodes, a deadline, or both: --primary and --deadline, "
                "or primary= and deadline="
            )
        if self.primary is not None:
            # NumPy's integers pass the check, but would not go into JSON.
            object.__setattr__(self, "primary", whole_number("primary", self.primary, 1, MAX_NODES))
        whole_number("max_transient", self.max_transient, 1, MAX_NODES)
        real_number("delta", self.delta, 0)
        real_number("sigma (a probability)", self.sigma, 0, 1)
        whole_number("simulations", self.simulations, 100, MAX_SIMULATIONS)
        whole_number("seed", self.seed, 0)
        if real_number("the market's start_price", self.market.start_price) <= 0:
            raise BadValueError(f"the spot price must be above 0, not {self.market.start_price:g}")
        if not self.template.jobs:
            raise BadValueError("the program computes nothing: its outputs are its inputs")
        jobs = len(self.template.jobs)
        if jobs > MAX_JOBS or (jobs := len(make_timeline(self.template).occurrences)) > MAX_JOBS:
            raise TooLargeError(
                f"the program has {jobs:,} jobs; the optimizer takes at most {MAX_JOBS:,}. "
                "Write a long loop with cm.iterate"
            )

    @property
    def start_up_hours(self) -> float:
        """From the command until the first nodes can work."""
        return Traits.of(self.market).boot_hours

    @property
    def allowed_hours(self) -> float | None:
        """What the deadline leaves once the first nodes can work, when the model's time starts."""
        if self.deadline_hours is None:
            return None
        return max(self.deadline_hours - self.start_up_hours, NO_TIME_HOURS)

    @property
    def prices(self) -> PriceList:
        """A forecast prices only the nodes. EC2's meter also prices disks and addresses."""
        return PriceList(self.billing)

    def budget(self, baseline_cost: float) -> float:
        return (1 + self.delta) * baseline_cost

    def transient_machine_for(self, primary_machine: Machine) -> Machine:
        other = self.transient_machine
        return other if other and other != primary_machine else primary_machine

    @property
    def chooses_primary(self) -> bool:
        return self.primary is None

    @cached_property
    def has_capacity(self) -> bool:
        """Whether the market can take only some of the nodes."""
        probe = draw_paths(self.market, np.arange(2.0), 1, np.random.default_rng(0))
        return probe.capacity is not None

    @property
    def has_curves(self) -> bool:
        """Whether a run depends only on the time of one hit, which allows the fast search."""
        return self.one_bid and Traits.of(self.market).has_bidding and not self.has_capacity

    @property
    def chance_error(self) -> float:
        """The standard error of a simulated chance near `sigma`."""
        return math.sqrt(self.sigma * (1 - self.sigma) / self.simulations)

    @property
    def least_chance(self) -> float:
        """What a simulation must show, so that the true chance is hardly ever more than
        `RISK_TOLERANCE` below `sigma`."""
        margin = max(self.chance_error, ONE_IN_A_THOUSAND * self.chance_error - RISK_TOLERANCE)
        return min(self.sigma + margin, 1)
