"""What a user would try without a plan, priced by the same model and the same bill."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cumulon.optimizer.markets.market import NO_BID, Traits
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.outcomes import Outcomes
from cumulon.optimizer.simulation.problem import TIME_LIMIT_RATIO
from cumulon.optimizer.simulation.replay import ReplaySimulator, replay_edges
from cumulon.optimizer.simulation.sizing import OnDemand, Sizer
from cumulon.optimizer.simulation.traces import draw_paths
from cumulon.plans.physical.store_policy import DEFAULT_POLICY
from cumulon.tiles.errors import TooLargeError

MAX_TRACES = 2000


class Alternative(NamedTuple):
    name: str
    machine: str
    nodes: int
    expected_cost: float
    expected_hours: float
    p_within_budget: float
    is_in_time: bool
    """It is sure of the deadline, or keeps the time limit, if there is either."""


def alternatives(advice: Recommendation) -> list[Alternative]:
    """Each that can run."""
    found = [_on_demand("on-demand", advice, advice.baseline_option)]
    if single := _one_machine(advice):
        found.append(_on_demand("one-machine", advice, single))
    return found + _restarting(advice)


def _on_demand(name: str, advice: Recommendation, option: OnDemand) -> Alternative:
    is_in_time = option.is_in_time(advice.problem)
    return _described(name, advice, option.machine.name, option.nodes, option.outcomes, is_in_time)


def _one_machine(advice: Recommendation) -> OnDemand | None:
    """The cheapest that is in time, or else the fastest."""
    singles = [option for option in advice.on_demand_options if option.nodes == 1]
    if not singles:
        with suppress(TooLargeError):
            baseline = advice.baseline_option
            singles = [Sizer(advice.problem, baseline.machine, baseline.store).exactly(1)]
    if in_time := [option for option in singles if option.is_in_time(advice.problem)]:
        return min(in_time, key=lambda option: option.cost)
    return min(singles, key=lambda option: option.hours, default=None)


def _restarting(advice: Recommendation) -> list[Alternative]:
    """As many spot nodes as the plan has nodes, at a bid of the on-demand price."""
    problem, plan, machine = advice.problem, advice.examined, advice.transient_profile
    if plan is None:
        return []
    workload, simulator, bid = plan.workload, advice.simulator, plan.cell.bid
    has_same_terms = problem.primary == 0 and problem.has_time_limit
    if not (has_same_terms and isinstance(simulator, ReplaySimulator)):
        problem = replace(
            problem,
            deadline_hours=None,
            max_delay_hours=None,
            store=None,
            primary=0,
            one_bid=False,
            policy=DEFAULT_POLICY,
        )
        clusters = Clusters(problem, advice.baseline_option, has_primaries=False)
        if not (spot_only := clusters[workload.size.nodes]):
            return []
        workload, rng = spot_only, np.random.default_rng(problem.seed)
        problem = replace(problem, time_limit_hours=TIME_LIMIT_RATIO * workload.unsynced_hours)
        count, edges = min(problem.simulations, MAX_TRACES), replay_edges(problem, [workload])
        paths = draw_paths(problem.market, edges, count, rng)
        simulator = ReplaySimulator(problem, clusters, paths, rng)
        bid = machine.on_demand_price if Traits.of(problem.market).has_bidding else NO_BID
    outcomes = simulator.restarting(workload, bid)
    limit_hours, deadline_hours = advice.problem.time_limit_hours, advice.problem.deadline_hours
    is_in_time = not deadline_hours and outcomes.hours_p95 <= (limit_hours or math.inf)
    nodes = workload.size.transient
    return [_described("all-spot-restart", advice, machine.name, nodes, outcomes, is_in_time)]


def _described(
    name: str, advice: Recommendation, machine: str, nodes: int, runs: Outcomes, is_in_time: bool
) -> Alternative:
    chance = runs.chance_within(advice.budget)
    hours = advice.problem.start_up_hours + float(runs.hours.mean())
    return Alternative(name, machine, nodes, runs.expected_cost, hours, chance, is_in_time)
