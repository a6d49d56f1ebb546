"""The optimizer's answer. Costs are US dollars for one run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.model.bottleneck import Bottleneck, find_bottleneck
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.frontier import FrontierPoint
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.search.validation import SpotPlan, Validator
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import OneBidSimulator, Outcomes, likely_range
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.replay import ReplaySimulator
from cumulon.optimizer.simulation.sizing import OnDemand
from cumulon.plans.physical.store_policy import StorePolicy
from cumulon.plans.plan import Forecast, Plan
from cumulon.plans.provisioning import SpotPool
from cumulon.plans.resources import ClusterPools, Machine
from cumulon.tiles.io.traffic import Traffic

_KEYS = (
    "machine",
    "store",
    "primary",
    "slots",
    "disk_gb",
    "disk_mib_per_second",
    "transient",
    "transient_machine",
    "pools",
    "delay_hours",
    "bid",
    "syncs",
    "sync_every",
    "expected_cost",
    "expected_cost_error",
    "on_demand_cost",
    "spot_cost",
    "bill",
    "store_requests",
    "bytes_to_store",
    "bytes_from_store",
    "saving",
    "cost_range",
    "cost_p95",
    "cost_worst_5",
    "expected_hours",
    "hours_range",
    "hours_p95",
    "p_within_budget",
    "p_within_budget_error",
    "p_hit",
    "expected_hits",
    "one_bid",
    "reserve",
    "p_reserve",
    "bottleneck",
    "reason",
)


@dataclass(frozen=True)
class Baseline:
    """The same program on on-demand nodes alone."""

    machine: str
    primary: int
    hours: float
    cost: float
    store: str
    bill: dict[str, float]

    @classmethod
    def of(cls, option: OnDemand) -> "Baseline":
        hours, bill = option.whole_hours, option.outcomes.bill.items()
        return cls(option.machine.name, option.nodes, hours, option.cost, option.store, bill)


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation:
    problem: Problem
    profile: Machine
    transient_profile: Machine
    baseline_option: OnDemand
    on_demand_options: Sequence[OnDemand]
    outcomes: Outcomes
    validator: Validator
    """With the traces that `outcomes` of a spot plan come from."""
    budget: float
    workload: Workload
    spot: SpotPlan | None
    """None if on-demand nodes alone are recommended."""
    examined: SpotPlan | None
    """`spot`, or else the cheapest spot plan, which reports show to explain its refusal."""
    reason: str
    grid: list[Cell]
    clusters: Clusters
    """Those of the grid."""
    rival_grids: dict[int, list[Cell]]
    """For the other numbers of primary nodes that were tried."""
    frontier: list[FrontierPoint]
    warnings: list[str]
    search_seconds: float
    picked_from: "Recommendation | None" = None
    """What was recommended, if the user has picked this plan instead. The grids, their clusters
    and the frontier are its own."""

    @property
    def recommended(self) -> "Recommendation":
        return self.picked_from or self

    @property
    def simulator(self) -> OneBidSimulator | ReplaySimulator:
        return self.validator.simulator

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline.of(self.baseline_option)

    @property
    def baseline_outcomes(self) -> Outcomes:
        return self.baseline_option.outcomes

    @property
    def machine(self) -> str:
        """The type of the primary nodes or, without any, of the spot nodes."""
        return self.profile.name

    @cached_property
    def limit(self) -> Bottleneck:
        policy = self.problem.policy_for(self.store) if self.spot else StorePolicy(store=self.store)
        return find_bottleneck(self.workload, self.problem.splitter(self.profile, policy))

    @property
    def bottleneck(self) -> str:
        return self.limit.resource

    @property
    def disk_mib_per_second(self) -> int:
        return self.workload.machines[-1].disk_mib_per_second

    @property
    def primary(self) -> int:
        return self.workload.size.primary

    @property
    def store(self) -> str:
        """Where synced tiles are safe: on the primary "nodes", or in a "bucket"."""
        return self.workload.store

    @property
    def slots(self) -> int:
        return self.profile.slots

    @property
    def transient_machine(self) -> str | None:
        return self.transient_profile.name if self.spot else None

    @property
    def pools(self) -> list[dict[str, str]]:
        """The `zone` and `machine` of each pool that spot nodes may come from, the best first.
        The zone is empty if the market names none."""
        return list(map(asdict, self._spot_pools))

    @cached_property
    def _spot_pools(self) -> tuple[SpotPool, ...]:
        if not self.spot:
            return ()
        traits, own = Traits.of(self.problem.market), self.transient_profile.name
        types = {each.name.lower(): each.name for each in traits.stand_ins}
        names = [own, *types.values()]
        zones = self.spot.zones or (traits.zone,)
        pools = [
            SpotPool(p.zone, types.get(p.machine.lower(), own))
            for p in traits.pools
            if p.zone in zones
        ]
        pools.sort(key=lambda pool: (zones.index(pool.zone), names.index(pool.machine)))
        return tuple(pools) or (SpotPool(traits.zone, own),)

    @property
    def delay_hours(self) -> float:
        """From launch to the bid."""
        return self.workload.delay_hours

    @property
    def transient(self) -> int:
        return self.workload.size.transient

    @property
    def bid(self) -> float | None:
        return self.spot.cell.stated_bid if self.spot else None

    @property
    def syncs(self) -> list[int]:
        return [sync.job for sync in self.spot.cell.syncs] if self.spot else []

    @property
    def sync_every(self) -> dict[int, int]:
        """For a sync in a loop: after every how many runs of its job."""
        syncs = self.spot.cell.syncs if self.spot else ()
        return {job: every for job, every in syncs if every > 1}

    @property
    def expected_cost(self) -> float:
        return self.outcomes.expected_cost

    @property
    def expected_cost_error(self) -> float:
        """The standard error that the simulation leaves."""
        return self.outcomes.cost_error if self.spot else 0.0

    @property
    def bill(self) -> dict[str, float]:
        """The items of `expected_cost`."""
        return self.outcomes.bill.items()

    @property
    def on_demand_cost(self) -> float:
        return self.bill["on_demand"]

    @property
    def spot_cost(self) -> float:
        return self.bill["spot"]

    @property
    def store_requests(self) -> int:
        """Like the bytes below, of a run without a hit. Inputs and outputs count."""
        return self._traffic.requests

    @property
    def bytes_to_store(self) -> int:
        return self._traffic.bytes_written

    @property
    def bytes_from_store(self) -> int:
        return self._traffic.bytes_read

    @property
    def _traffic(self) -> Traffic:
        return self.workload.calm_traffic(self.spot.cell.syncs if self.spot else ())

    @property
    def saving(self) -> float:
        """As a share of the baseline's cost."""
        return 1 - self.expected_cost / self.baseline.cost

    @property
    def cost_range(self) -> tuple[float, float]:
        return likely_range(self.outcomes.cost)

    @property
    def cost_p95(self) -> float:
        return self.outcomes.cost_p95

    @property
    def cost_worst_5(self) -> float:
        """The mean of the costliest 5% of runs."""
        return self.outcomes.cost_worst_5

    @property
    def expected_hours(self) -> float:
        """Like every time here, from the command that starts the run."""
        return self.problem.start_up_hours + float(self.outcomes.hours.mean())

    @property
    def hours_range(self) -> tuple[float, float]:
        return likely_range(self.problem.start_up_hours + self.outcomes.hours)

    @property
    def hours_p95(self) -> float:
        return self.hours_range[1]

    @property
    def p_within_budget(self) -> float:
        return self.outcomes.chance_within(self.budget)

    @property
    def p_within_budget_error(self) -> float:
        chance = self.p_within_budget
        return math.sqrt(chance * (1 - chance) / self.problem.simulations)

    @property
    def p_hit(self) -> float:
        return float(self.outcomes.was_hit.mean())

    @property
    def expected_hits(self) -> float:
        return float(self.outcomes.hits.mean())

    @property
    def one_bid(self) -> bool:
        return self.problem.one_bid

    @property
    def reserve(self) -> int:
        """The on-demand nodes that the run adds if it would otherwise be late."""
        return self.spot.provisioning.reserve if self.spot and self.spot.provisioning else 0

    @property
    def disk_gb(self) -> int:
        """Of each node, as a run in the cloud rents it by default."""
        return self.workload.disk_gb

    @property
    def p_reserve(self) -> float:
        return float(self.outcomes.used_reserve.mean())

    @property
    def has_bidding(self) -> bool:
        return Traits.of(self.problem.market).has_bidding

    @property
    def grid_primary(self) -> int:
        return self.clusters.primary

    @property
    def required_chance(self) -> float:
        """Of keeping the budget: `sigma` or, where no plan has that, what on-demand nodes have."""
        chance = self.recommended.p_within_budget
        if chance >= self.problem.sigma:
            return self.problem.sigma
        return min(chance, self.baseline_outcomes.chance_within(self.budget))

    def candidates(self) -> Iterator[tuple[int, Cell, bool]]:
        """Every cell tried, with its primary nodes and whether it meets the user's conditions."""
        problem, least_chance = self.recommended.problem, self.required_chance
        for primary, cells in ({self.grid_primary: self.grid} | self.rival_grids).items():
            is_allowed = problem.chooses_primary or primary == problem.primary
            yield from ((primary, c, is_allowed and c.is_feasible(least_chance)) for c in cells)

    @property
    def node_pools(self) -> ClusterPools:
        machines = self.workload.machines
        return ClusterPools.of(machines, self.workload.size, self.bid, self.reserve)

    @property
    def plan(self) -> Plan:
        """The recommendation, ready to be saved or passed to `cm.run`."""
        pools, syncs = self.node_pools, dict.fromkeys(self.syncs, 1) | self.sync_every
        return replace(
            Plan.of(
                self.workload.layout, self.machine, pools.size, pools.spot.bid, syncs, self.store
            ),
            transient_machine=self.transient_machine,
            delay_hours=self.delay_hours,
            deadline_hours=self.problem.deadline_hours,
            deadline_at=self.problem.deadline_at,
            least_hours=self._least_hours if self.problem.deadline_at else 0,
            start_up_hours=self.problem.start_up_hours,
            storage=self.workload.storage,
            io_policy=self.problem.policy.io,
            storage_primaries=self.problem.policy.storage_primaries,
            provisioning=self.spot.provisioning if self.spot else None,
            forecast=Forecast(
                self.expected_cost,
                self.cost_p95,
                self.expected_hours,
                self.hours_p95,
                self.store_requests,
                self.bytes_to_store,
                self.bytes_from_store,
                self.bill,
                self.workload.model_error,
            ),
            profiles=pools.machines,
            pools=self._spot_pools,
            pool_profiles=Traits.of(self.problem.market).stand_ins if self.spot else (),
            zones_are_assumed=self.problem.zones_are_assumed,
            only_zones=self.problem.only_zones,
        )

    @property
    def _least_hours(self) -> float:
        syncs = self.spot.cell.syncs if self.spot else ()
        clusters = self.validator.search.clusters
        return self.problem.start_up_hours + clusters.latest_finish_hours(self.workload, syncs)

    def to_dict(self) -> dict[str, Any]:
        return {
            "baseline": asdict(self.baseline),
            "budget": self.budget,
            "warnings": self.warnings,
            "search_seconds": self.search_seconds,
            "recommendation": {key: getattr(self, key) for key in _KEYS},
            "profile": self.profile.provenance,
            "frontier": [point._asdict() for point in self.frontier],
        }
