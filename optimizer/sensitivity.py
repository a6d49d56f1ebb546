"""How a recommendation fares, and what would replace it, if its assumptions are too kind."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.deciding import recommend
from cumulon.optimizer.markets.paths import Floats, Market, PricePaths
from cumulon.optimizer.outcomes import Trial
from cumulon.optimizer.problem import Problem
from cumulon.optimizer.recommendation import Recommendation
from cumulon.optimizer.recovery import latest_finish_hours
from cumulon.optimizer.sizing import Sizer
from cumulon.optimizer.splitting import Splitter
from cumulon.optimizer.timing import time_layout
from cumulon.optimizer.traces import Traces, draw_paths, time_edges

HOSTILITY = 2
SLOWDOWN = 1 / 0.8


@dataclass(frozen=True)
class Hastened:
    """The same prices, come sooner: hits are `ratio` times as frequent."""

    market: Market
    ratio: float

    @property
    def description(self) -> str:
        return self.market.description

    @property
    def start_price(self) -> float:
        return self.market.start_price

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        _, mean, peak = self.market.sample(self.ratio * edges_hours, count, rng)
        return PricePaths(edges_hours, mean, peak)


class WhatIf(NamedTuple):
    """The budget follows the baseline, which slower machines make dearer too."""

    change: str
    baseline_cost: float
    expected_cost: float
    """Of the recommended plan, kept as it is."""
    p_within_budget: float
    meets_deadline: bool
    transient: int
    """From here on, the plan that would be recommended instead, for the same primary nodes."""
    bid: float | None
    syncs: list[int]
    best_expected_cost: float
    best_meets_deadline: bool
    baseline_meets_deadline: bool


def what_ifs(advice: Recommendation) -> list[WhatIf]:
    problem = replace(
        advice.problem,
        machines=(advice.profile,),
        transient_machine=advice.transient_profile,
        primary=advice.primary,
        max_delay_hours=None,
    )
    hostile = replace(problem, market=Hastened(problem.market, HOSTILITY))
    slow = replace(
        problem,
        machines=(advice.profile.slowed(SLOWDOWN),),
        transient_machine=advice.transient_profile.slowed(SLOWDOWN),
    )
    return [
        _what_if("Hits come twice as often", advice, hostile),
        _what_if("Machines are 20% slower", advice, slow),
    ]


def _what_if(change: str, advice: Recommendation, problem: Problem) -> WhatIf:
    (machine,), size = problem.machines, advice.workload.size
    sizer = Sizer(problem, machine)
    baseline, alone = sizer.exactly(advice.baseline.primary), sizer.exactly(size.primary)
    budget, deadline = (1 + problem.delta) * baseline.cost, problem.deadline_hours or np.inf
    workload = alone.workload
    if advice.spot:
        splitter = Splitter(
            problem.template, machine, False, problem.transient_machine, problem.policy
        )
        workload = time_layout(splitter, splitter.measure(advice.workload.layout, size), size)
        workload = workload.no_faster_alone_than(alone.hours).after(advice.delay_hours)
    rng, edges = np.random.default_rng(problem.seed), time_edges([workload], problem.billing)
    paths = draw_paths(problem.market, edges, problem.simulations, rng, advice.delay_hours)
    trial = Trial(Traces(paths, problem.billing, [advice.bid or 0]), machine.on_demand_price, rng)
    spot = advice.spot
    kept = trial.play(workload, spot.cell.bid, spot.cell.syncs) if spot else trial.alone(workload)

    # If these primary nodes can no longer meet the deadline, no spot plan beside them can.
    reachable = problem.deadline_hours and max(deadline, alone.worst_hours)
    delta = max(budget / alone.cost - 1, 0)
    best = recommend(replace(problem, delta=delta, deadline_hours=reachable), rough=True)
    cost, chance = kept.expected_cost, kept.chance_within(budget)
    in_time, best_in_time = (
        latest_finish_hours(each, plan.spot.cell.syncs if plan.spot else ()) <= deadline
        for each, plan in ((workload, advice), (best.workload, best))
    )
    # The short search may pass over the plan that the full one found.
    is_sound = in_time >= best_in_time and chance >= problem.least_chance
    stays = is_sound and cost <= best.expected_cost
    winner = advice if stays else best
    return WhatIf(
        change=change,
        baseline_cost=baseline.cost,
        expected_cost=cost,
        p_within_budget=chance,
        meets_deadline=in_time,
        transient=winner.transient,
        bid=winner.bid,
        syncs=winner.syncs,
        best_expected_cost=cost if stays else best.expected_cost,
        best_meets_deadline=in_time if stays else best_in_time,
        baseline_meets_deadline=baseline.worst_hours <= deadline,
    )
