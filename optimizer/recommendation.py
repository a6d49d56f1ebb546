"""The optimizer's answer. Costs are US dollars for one run."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from cumulon.optimizer.curves import Outcomes
from cumulon.optimizer.markets.paths import Floats
from cumulon.optimizer.problem import Problem
from cumulon.optimizer.search import Cell
from cumulon.optimizer.timeline import make_timeline
from cumulon.optimizer.workload import Workload
from cumulon.plans.plan import Plan

_KEYS = (
    "machine",
    "primary",
    "transient",
    "bid",
    "syncs",
    "sync_every",
    "expected_cost",
    "saving",
    "cost_p95",
    "expected_hours",
    "hours_p95",
    "p_within_budget",
    "p_hit",
    "reason",
)


@dataclass(frozen=True)
class Baseline:
    """The same program on the primary nodes alone."""

    machine: str
    primary: int
    hours: float
    cost: float


class SpotPlan(NamedTuple):
    """A cell of the grid, priced again on traces that the search did not see."""

    cell: Cell
    workload: Workload
    outcomes: Outcomes
    p_within_budget: float
    cost_by_hit_time: tuple[Floats, Floats]


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation:
    problem: Problem
    baseline: Baseline
    budget: float
    workload: Workload
    spot: SpotPlan | None
    """None if the baseline is recommended."""
    examined: SpotPlan
    """`spot`, or else the cheapest spot plan, which reports show to explain its refusal."""
    reason: str
    grid: list[Cell]
    warnings: list[str]
    search_seconds: float

    @property
    def machine(self) -> str:
        return self.baseline.machine

    @property
    def primary(self) -> int:
        return self.baseline.primary

    @property
    def transient(self) -> int:
        return self.workload.size.transient

    @property
    def bid(self) -> float | None:
        return self.spot.cell.bid if self.spot else None

    @property
    def syncs(self) -> list[int]:
        return list(self.spot.cell.syncs) if self.spot else []

    @property
    def sync_every(self) -> dict[int, int]:
        """For a sync in a loop: after every how many runs of its job."""
        timeline = make_timeline(self.problem.template)
        return {job: every for job in self.syncs if (every := timeline.sync_every(job)) > 1}

    @property
    def expected_cost(self) -> float:
        return float(self._outcomes.cost.mean())

    @property
    def saving(self) -> float:
        """As a share of the baseline's cost."""
        return 1 - self.expected_cost / self.baseline.cost

    @property
    def cost_p95(self) -> float:
        return float(np.quantile(self._outcomes.cost, 0.95))

    @property
    def expected_hours(self) -> float:
        return float(self._outcomes.hours.mean())

    @property
    def hours_p95(self) -> float:
        return float(np.quantile(self._outcomes.hours, 0.95))

    @property
    def p_within_budget(self) -> float:
        return self.spot.p_within_budget if self.spot else 1.0

    @property
    def p_hit(self) -> float:
        return float(self._outcomes.was_hit.mean())

    @property
    def plan(self) -> Plan:
        syncs = dict.fromkeys(self.syncs, 1) | self.sync_every
        return Plan.of(self.workload.layout, self.machine, self.workload.size, self.bid, syncs)

    def to_dict(self) -> dict[str, Any]:
        """What `cumulon plan --json` prints."""
        return {
            "baseline": asdict(self.baseline),
            "budget": self.budget,
            "warnings": self.warnings,
            "search_seconds": self.search_seconds,
            "recommendation": {key: getattr(self, key) for key in _KEYS},
        }

    @property
    def _outcomes(self) -> Outcomes:
        if self.spot:
            return self.spot.outcomes
        hours = np.array([self.baseline.hours])
        return Outcomes(np.array([self.baseline.cost]), hours, np.array([False]), hours)
