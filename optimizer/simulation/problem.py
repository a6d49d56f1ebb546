"""The question that the optimizer answers, checked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cumulon.optimizer.billing import Billing
from cumulon.optimizer.catalog.type_names import is_standard
from cumulon.optimizer.markets.market import Market, Traits
from cumulon.optimizer.model.error import MAX_MODEL_ERROR, MODEL_ERRORS
from cumulon.optimizer.model.timeline import make_timeline
from cumulon.optimizer.model.workload import NO_TRANSFERS, Workload
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.optimizer.usage import PriceList, forecast_prices
from cumulon.plans.lowering.template import Template
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, STORES, StorePolicy
from cumulon.plans.resources import ClusterPools, ClusterSize, Machine, NodePool
from cumulon.plans.time_model.splitter import Splitter
from cumulon.tiles.errors import BadValueError, TooLargeError, real_number, whole_number
from cumulon.tiles.units import format_count

MAX_NODES = 1000
MAX_SIMULATIONS = 200_000
MAX_JOBS = 3000
NO_TIME_HOURS = 1e-9
"""Stands for zero in a duration that is used as a divisor."""
TIME_LIMIT_RATIO = 2
"""Of the baseline's time."""
PATIENCE_RATIO, PATIENCE_HOURS = 2, 1.0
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
    deadline_at: float | None = None
    """In seconds since 1970, if the deadline is a clock time."""
    transient_machine: Machine | None = None
    """By default, the primary nodes' own."""
    max_delay_hours: float | None = None
    policy: StorePolicy = DEFAULT_POLICY
    """For primary nodes as the store."""
    store: str | None = None
    """By default, it is chosen."""
    time_limit_hours: float | None = None
    """For the 95th percentile of a run's time. `with_baseline` sets it."""
    aim_share: float = 1
    """Of the time limit: by when the policy aims to end, so that enough runs keep the limit."""
    max_transient: int = 150
    delta: float = 0.05
    sigma: float = 0.9
    simulations: int = 10_000
    seed: int = 0
    tile: int | None = None
    thorough: bool = False
    one_bid: bool = False
    model_error: float | None = None
    """By default, what is usual for the profiles."""
    spot_quota: int | None = None
    on_demand_quota: int | None = None
    """Both in vCPUs."""
    input_urls: tuple[str, ...] = ()
    likely_transient: int | None = None
    """A count of spot nodes near which to search."""
    zones_are_assumed: bool = False
    """Whether neither the user nor a history has named the market's zones."""
    only_zones: tuple[str, ...] = ()
    """Those that the user named, in full."""
    assumptions: tuple[str, ...] = ()
    """Sentences on where the inputs come from."""
    notes: tuple[str, ...] = ()
    """Warnings that came with the inputs."""

    def __post_init__(self) -> None:
        if self.primary is None and self.deadline_hours is None and not self._needs_primaries:
            object.__setattr__(self, "primary", 0)
        if self.primary is not None:
            # NumPy's integers pass the check, but would not go into JSON.
            object.__setattr__(self, "primary", whole_number("primary", self.primary, 0, MAX_NODES))
        if self.primary == 0:
            self._check_without_primaries()
        for store in self.stores:
            self.policy_for(store)
        whole_number("max_transient", self.max_transient, 1, MAX_NODES)
        real_number("delta", self.delta, 0)
        real_number("sigma (a probability)", self.sigma, 0, 1)
        whole_number("simulations", self.simulations, 100, MAX_SIMULATIONS)
        real_number("model_error", self.model_error or 0, 0, MAX_MODEL_ERROR)
        whole_number("spot_quota, in vCPUs,", self.spot_quota or 0, 0)
        whole_number("on_demand_quota, in vCPUs,", self.on_demand_quota or 0, 0)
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
    def _needs_primaries(self) -> bool:
        return "bucket" not in self.stores or self.one_bid or bool(self.max_delay_hours)

    @property
    def chooses_spot_type(self) -> bool:
        """Beside primary nodes, the spot nodes have their type unless the user names another."""
        return not (self.transient_machine or self.primary or self._needs_primaries)

    @property
    def head(self) -> NodePool:
        return ClusterPools.of(self.machines, ClusterSize(0, 1)).head

    def most_nodes(self, machine: Machine, is_spot: bool = False, other_vcpus: int = 0) -> int:
        """Of one type, within any quota."""
        most = self.max_transient if is_spot else MAX_NODES
        quota = self.spot_quota if is_spot else self.on_demand_quota
        if quota is None or ("." in machine.name and not is_standard(machine.name)):
            return most
        return min(most, max(quota - other_vcpus, 0) // (machine.vcpus or machine.slots))

    def most_reserve(self, machine: Machine, steady: NodePool | None = None) -> int:
        """Beside the `steady` nodes, which by default are the head."""
        steady = steady or self.head
        held_vcpus = steady.count * (steady.machine.vcpus or steady.machine.slots)
        return self.most_nodes(machine, other_vcpus=held_vcpus)

    def quotas_allow_spot(self, machine: Machine) -> bool:
        """Whether they have room for a spot node, and for an on-demand one to fall back on."""
        return bool(self.most_nodes(machine, is_spot=True) and self.most_reserve(machine))

    def require_quota(self) -> None:
        nodes = self.primary or 1
        if all(self.most_nodes(machine) < nodes for machine in self.machines):
            kind = self.machines[0].name if len(self.machines) == 1 else "any type"
            raise BadValueError(
                f"the quota of {self.on_demand_quota:,} on-demand vCPUs has no room for "
                f"{format_count(nodes, 'node')} of {kind}. Have it raised and run cumulon cloud "
                "check again, or plan for a larger one with --on-demand-quota"
            )

    def _check_without_primaries(self) -> None:
        for is_given, what in (
            (self.store == "nodes", "--store nodes keeps the durable tiles on them"),
            (self.one_bid, "with --one-bid they finish the run after a hit"),
            (self.max_delay_hours, "with --max-delay they work until the bid"),
        ):
            if is_given:
                raise BadValueError(f"this needs at least one primary node: {what}")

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
        return forecast_prices(self.billing, Traits.of(self.market).has_extras)

    def as_run(self, workload: Workload) -> Workload:
        """With what a run adds to its jobs: start-up, the model's error, and the download."""
        outputs = (self.template.matrices[matrix] for matrix in self.template.outputs.values())
        is_without_s3 = self.downloads_outputs and not workload.uses_bucket
        return replace(
            workload,
            transfers=NO_TRANSFERS if is_without_s3 else workload.transfers,
            start_up_hours=self.start_up_hours,
            model_error=self.error_of(workload.machines),
            egress_bytes=sum(each.nbytes for each in outputs) if self.downloads_outputs else 0,
        )

    def error_of(self, machines: Iterable[Machine]) -> float:
        if self.model_error is not None or Traits.of(self.market).follows_paper:
            return self.model_error or 0
        return max(MODEL_ERRORS[machine.provenance] for machine in machines)

    @property
    def downloads_outputs(self) -> bool:
        """The outputs are taken to go where the inputs are. A placeholder stands for a bucket's."""
        has_data = [leaf.source is not None for leaf in self.template.inputs]
        return bool(has_data) and all(has_data) and not self.input_urls

    @property
    def stores(self) -> tuple[str, ...]:
        """Those that compete in plans with spot nodes."""
        return ("bucket",) if self.primary == 0 else self.baseline_stores

    @property
    def baseline_stores(self) -> tuple[str, ...]:
        if self.store is not None:
            return (self.store,)
        is_for_nodes = self.policy != DEFAULT_POLICY or Traits.of(self.market).follows_paper
        return ("nodes",) if is_for_nodes and self.primary != 0 else STORES

    def policy_for(self, store: str) -> StorePolicy:
        return replace(self.policy, store=store)

    def splitter(
        self, machine: Machine, policy: StorePolicy, transient_machine: Machine | None = None
    ) -> Splitter:
        moves_files = policy.uses_bucket or not Traits.of(self.market).follows_paper
        return Splitter(self.template, machine, False, transient_machine, policy, moves_files)

    @property
    def has_time_limit(self) -> bool:
        """With neither primary nodes nor a deadline, the baseline sets how long a run may take."""
        return not self.primary and self.deadline_hours is None

    def with_baseline(self, baseline_hours: float) -> "Problem":
        if not self.has_time_limit:
            return self
        # The limit is on the whole time, and the model's starts when the nodes can work.
        whole_hours = TIME_LIMIT_RATIO * (self.start_up_hours + baseline_hours)
        return replace(self, time_limit_hours=whole_hours - self.start_up_hours)

    @property
    def aim_hours(self) -> float | None:
        return self.time_limit_hours and self.aim_share * self.time_limit_hours

    @property
    def patient_hours(self) -> float | None:
        """A later time to aim at, where waiting for spot nodes still keeps the time limit."""
        return self.time_limit_hours and PATIENCE_RATIO * self.time_limit_hours + PATIENCE_HOURS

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
        traits = Traits.of(self.market)
        return self.one_bid and traits.has_bidding and not (self.has_capacity or traits.pools)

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
