"""How a recommendation fares, and what would replace it, if its assumptions are too optimistic."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import NO_BID, Market, Overlay, PricePaths, Traits
from cumulon.optimizer.model.timing import time_layout
from cumulon.optimizer.model.workload import Workload
from cumulon.optimizer.search.recommend import WORTH_A_CHANGE, recommend
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import OneBidSimulator
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.replay import ReplaySimulator, replay_edges
from cumulon.optimizer.simulation.sizing import OnDemand, Sizer
from cumulon.optimizer.simulation.traces import Traces, draw_paths, time_edges
from cumulon.plans.resources import Machine
from cumulon.tiles.grid import Floats

HIT_RATE_RATIO = 2
SLOWDOWN = 1 / 0.8
MAX_SIMULATIONS = 2500


class SpedUpMarket(Overlay):
    """The same market with time running faster, so that hits are `ratio` times as frequent."""

    def __init__(self, market: Market, ratio: float) -> None:
        super().__init__(market)
        self._ratio, self.spell_hours = ratio, Traits.of(market).spell_hours / ratio
        self.calmer = self.cycle_hours = None

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        return PricePaths(
            edges_hours, *self.market.sample(self._ratio * edges_hours, count, rng)[1:]
        )


class WhatIf(NamedTuple):
    """The budget follows the baseline, which slower machines make costlier too."""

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
        machines=(advice.baseline_option.machine,),
        likely_transient=advice.transient if advice.spot and not advice.primary else None,
        transient_machine=advice.transient_profile,
        max_delay_hours=None,
        simulations=min(advice.problem.simulations, MAX_SIMULATIONS),
    )
    harsher = replace(problem, market=SpedUpMarket(problem.market, HIT_RATE_RATIO))
    slow = replace(
        problem,
        machines=(advice.baseline_option.machine.slowed(SLOWDOWN),),
        transient_machine=advice.transient_profile.slowed(SLOWDOWN),
    )
    return [
        _what_if("Hits come twice as often", advice, harsher),
        _what_if("Machines are 20% slower", advice, slow, SLOWDOWN),
    ]


def _what_if(change: str, advice: Recommendation, problem: Problem, slowdown: float = 1) -> WhatIf:
    def retimed(machine: Machine, workload: Workload) -> OnDemand:
        sizer = Sizer(problem, machine, workload.store)
        return sizer.roughly(workload.size.primary, workload.layout.tiling)

    (machine,), size = problem.machines, advice.workload.size
    alone = baseline = retimed(machine, advice.baseline_option.workload)
    if advice.spot and size.primary and advice.machine != advice.baseline.machine:
        alone = Sizer(problem, advice.profile.slowed(slowdown), advice.store).exactly(size.primary)
    elif size.primary and (size.primary, advice.store) != (baseline.nodes, baseline.store):
        alone = Sizer(problem, machine, advice.store).exactly(size.primary)
    problem, budget = problem.with_baseline(baseline.hours), problem.budget(baseline.cost)
    deadline, has_primaries = problem.allowed_hours or np.inf, size.primary and problem.primary != 0
    clusters = Clusters(problem, alone, baseline.nodes, bool(has_primaries))
    workload, spot, lean = baseline.workload, advice.spot, []
    if not spot and advice.workload is not advice.baseline_option.workload:
        lean = [retimed(advice.profile.slowed(slowdown), advice.workload)]
        workload = lean[0].workload
    if spot:
        splitter = clusters.splitter
        workload = time_layout(splitter, splitter.measure(advice.workload.layout, size), size)
        workload = clusters.as_launched(workload).after(advice.delay_hours)
    simulator = _simulator(problem, clusters, workload, spot.cell.bid if spot else NO_BID)
    if not spot:
        kept = simulator.alone(workload)
    elif isinstance(simulator, ReplaySimulator):
        # The run would still go by what the plan believes of the market.
        kept = simulator.play(workload, spot.cell.bid, spot.cell.syncs, spot.provisioning)
    else:
        kept = simulator.play(workload, spot.cell.bid, spot.cell.syncs)

    # If these primary nodes can no longer meet the deadline, no single bid beside them can.
    if problem.one_bid and problem.deadline_hours:
        least_hours = math.nextafter(problem.start_up_hours + alone.worst_hours, math.inf)
        problem = replace(problem, deadline_hours=max(problem.deadline_hours, least_hours))
    best = recommend(
        problem, rough=True, baseline=baseline, clusters=clusters, on_demand_options=lean
    )
    cost, chance = kept.expected_cost, kept.chance_within(budget)
    in_time, best_in_time = (
        clusters.latest_finish_hours(each, plan.spot.cell.syncs if plan.spot else ()) <= deadline
        for each, plan in ((workload, advice), (best.workload, best))
    )
    # The short search may pass over the plan that the full one found.
    is_sound = in_time >= best_in_time and chance >= problem.least_chance
    # Other traces would give one plan two costs.
    ours, theirs = ((a.machine, a.workload.size, a.bid, a.syncs) for a in (advice, best))
    stays = ours == theirs or (is_sound and cost <= (1 + WORTH_A_CHANGE) * best.expected_cost)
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


def _simulator(
    problem: Problem, clusters: Clusters, workload: Workload, bid: float
) -> OneBidSimulator | ReplaySimulator:
    rng, count = np.random.default_rng(problem.seed), problem.simulations
    draw = partial(
        draw_paths, problem.market, count=count, rng=rng, delay_hours=workload.delay_hours
    )
    if not problem.has_curves:
        return ReplaySimulator(problem, clusters, draw(replay_edges(problem, [workload])), rng)
    paths = draw(time_edges([workload], problem.billing))
    return OneBidSimulator(
        Traces(paths, problem.prices, [bid if workload.size.transient else 0]), rng
    )
