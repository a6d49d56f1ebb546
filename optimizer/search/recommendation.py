"""The optimizer's answer. Costs are US dollars for one run."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.search.validation import FrontierPoint, SpotPlan
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.optimizer.simulation.problem import Problem
from cumulon.plans.plan import Forecast, Plan
from cumulon.plans.resources import ClusterPools, Machine
from cumulon.tiles.io.traffic import Traffic

_KEYS = (
    "machine",
    "store",
    "primary",
    "slots",
    "disk_gb",
    "transient",
    "transient_machine",
    "delay_hours",
    "bid",
    "syncs",
    "sync_every",
    "expected_cost",
    "expected_cost_error",
    "on_demand_cost",
    "spot_cost",
    "bucket_cost",
    "store_requests",
    "bytes_to_store",
    "bytes_from_store",
    "saving",
    "cost_p95",
    "cost_worst_5",
    "expected_hours",
    "hours_p95",
    "p_within_budget",
    "p_within_budget_error",
    "p_hit",
    "expected_hits",
    "one_bid",
    "reserve",
    "p_reserve",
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


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation:
    problem: Problem
    profile: Machine
    transient_profile: Machine
    baseline: Baseline
    baseline_outcomes: Outcomes
    budget: float
    workload: Workload
    spot: SpotPlan | None
    """None if the baseline is recommended."""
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

    @property
    def machine(self) -> str:
        return self.baseline.machine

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
        return self.outcomes.expected_cost if self.spot else self.baseline.cost

    @property
    def expected_cost_error(self) -> float:
        """The standard error that the simulation leaves."""
        return self.outcomes.cost_error if self.spot else 0.0

    @property
    def on_demand_cost(self) -> float:
        return self.expected_cost - self.spot_cost - self.bucket_cost

    @property
    def spot_cost(self) -> float:
        return float(self.outcomes.spot_cost.mean())

    @property
    def bucket_cost(self) -> float:
        """For requests and storage."""
        return float(np.mean(self.outcomes.bucket_cost))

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
    def cost_p95(self) -> float:
        return self.outcomes.cost_p95

    @property
    def cost_worst_5(self) -> float:
        """The mean of the costliest 5% of runs."""
        return self.outcomes.cost_worst_5

    @property
    def expected_hours(self) -> float:
        return float(self.outcomes.hours.mean())

    @property
    def hours_p95(self) -> float:
        return self.outcomes.hours_p95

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

    def candidates(self) -> Iterator[tuple[int, Cell, bool]]:
        """Every cell tried, with its primary nodes and whether it meets the user's conditions."""
        problem = self.problem
        for primary, cells in ({self.grid_primary: self.grid} | self.rival_grids).items():
            is_allowed = problem.chooses_primary or primary == problem.primary
            yield from ((primary, c, is_allowed and c.is_feasible(problem.sigma)) for c in cells)

    @property
    def pools(self) -> ClusterPools:
        machines = self.profile, self.transient_profile
        return ClusterPools.of(machines, self.workload.size, self.bid, self.reserve)

    @property
    def plan(self) -> Plan:
        """The recommendation, ready to be saved or passed to `cm.run`."""
        pools, syncs = self.pools, dict.fromkeys(self.syncs, 1) | self.sync_every
        return replace(
            Plan.of(
                self.workload.layout, self.machine, pools.size, pools.spot.bid, syncs, self.store
            ),
            transient_machine=self.transient_machine,
            delay_hours=self.delay_hours,
            deadline_hours=self.problem.deadline_hours,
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
            ),
            profiles=pools.machines,
        )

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

    @property
    def outcomes(self) -> Outcomes:
        return self.spot.outcomes if self.spot else self.baseline_outcomes
