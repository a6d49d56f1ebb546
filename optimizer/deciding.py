"""From a problem to a recommendation: the baseline, the search, and a check on fresh traces."""

import time
from collections.abc import Callable

import numpy as np

from cumulon.optimizer.curves import CurveEvaluator, Syncs
from cumulon.optimizer.problem import Problem
from cumulon.optimizer.recommendation import Baseline, Recommendation, SpotPlan
from cumulon.optimizer.search import Cell, Goal, bid_ladder, search_grid
from cumulon.optimizer.splitting import ClusterSize, Splitter
from cumulon.optimizer.timeline import Occurrence, make_timeline
from cumulon.optimizer.traces import Traces, time_edges
from cumulon.optimizer.workload import Workload, build_workload
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.units import format_count, format_dollars, format_hours

MAX_BASELINE_HOURS = 24 * 365
FULL_SEARCH_JOBS = 24
"""Past this, node counts are thinned out; past `MAX_SYNC_CHOICES`, so are the places for syncs."""
MAX_SYNC_CHOICES = 50
MAX_JOBS = 500


def recommend(
    problem: Problem, on_progress: Callable[[float], None] = lambda _: None
) -> Recommendation:
    started = time.perf_counter()
    template, price = problem.template, problem.machine.on_demand_price
    jobs = make_timeline(template).occurrences
    if len(jobs) > MAX_JOBS:
        raise TooLargeError(
            f"the program has {len(jobs):,} jobs; the optimizer takes at most {MAX_JOBS:,}. "
            "Write a long loop with cm.iterate"
        )
    transients, sync_choices, thinning = _search_space(problem, jobs)
    alone, workloads = build_workloads(problem, transients, lambda done: on_progress(0.15 * done))
    baseline = _baseline(problem, alone)
    budget = (1 + problem.delta) * baseline.cost

    edges = time_edges(list(workloads.values()))
    search_rng, check_rng = np.random.default_rng(problem.seed).spawn(2)

    def draw(rng: np.random.Generator) -> Callable[[int], CurveEvaluator]:
        traces = Traces(problem.market.sample(edges, problem.simulations, rng), problem.billing)
        return lambda transient: CurveEvaluator(workloads[transient], traces, price)

    # A bill that equals the budget is within it, however the sums round.
    goal = Goal(budget * (1 + 1e-12), problem.sigma, sync_choices)
    ladder = bid_ladder(problem.market.start_price, price)
    cells = search_grid(
        draw(search_rng), transients, ladder, goal, lambda done: on_progress(0.15 + 0.85 * done)
    )
    fresh = draw(check_rng)

    def check(cell: Cell) -> SpotPlan:
        evaluator = fresh(cell.transient)
        outcomes = evaluator.outcomes(cell.bid, cell.syncs)
        chance = float(np.mean(outcomes.cost <= goal.budget))
        curve = evaluator.cost_by_hit_time(cell.bid, cell.syncs)
        return SpotPlan(cell, workloads[cell.transient], outcomes, chance, curve)

    # The best of many noisy cells flatters itself, so it must hold on fresh traces too.
    checked = map(check, _promising(cells, problem.sigma, baseline))
    least_chance = min(problem.sigma + problem.chance_error, 1)
    winner = next((plan for plan in checked if _holds(plan, least_chance, baseline)), None)
    if winner:
        reason = (
            f"Of {len(cells):,} plans with spot nodes, this is the cheapest that keeps the budget "
            f"with probability {problem.sigma:g} or more, also when checked on fresh price traces."
        )
    else:
        reason = _why_not_spot(problem, cells, baseline)
    hours = float(winner.outcomes.hours.mean()) if winner else baseline.hours
    no_spot = [Cell(0, bid, (), baseline.cost, 1.0) for bid in sorted({c.bid for c in cells})]
    return Recommendation(
        problem=problem,
        baseline=baseline,
        budget=budget,
        workload=winner.workload if winner else alone,
        spot=winner,
        examined=winner or check(min(cells, key=lambda cell: cell.expected_cost)),
        reason=reason,
        grid=no_spot + cells,
        warnings=problem.warnings(hours) + thinning,
        search_seconds=time.perf_counter() - started,
    )


def build_workloads(
    problem: Problem, transients: list[int], on_progress: Callable[[float], None] = lambda _: None
) -> tuple[Workload, dict[int, Workload]]:
    """The baseline's, and one for each number of transient nodes."""
    splitter = Splitter(problem.template, problem.machine)
    alone = build_workload(splitter, ClusterSize(problem.primary, 0), problem.tile)
    if alone.unsynced_hours > MAX_BASELINE_HOURS:
        raise TooLargeError(
            f"the program would take {format_hours(alone.unsynced_hours)} on "
            f"{format_count(problem.primary, 'primary node')}; the limit is a year. Use more nodes"
        )
    workloads = {}
    for done, transient in enumerate(transients, 1):
        workload = build_workload(splitter, ClusterSize(problem.primary, transient), problem.tile)
        workloads[transient] = workload.no_faster_alone_than(alone.unsynced_hours)
        on_progress(done / len(transients))
    return alone, workloads


def _baseline(problem: Problem, alone: Workload) -> Baseline:
    hours = alone.unsynced_hours
    node_cost = problem.billing.on_demand_cost(problem.machine.on_demand_price, np.array([hours]))
    cost = problem.primary * float(node_cost[0])
    return Baseline(problem.machine.name, problem.primary, hours, cost)


def _search_space(problem: Problem, jobs: list[Occurrence]) -> tuple[list[int], Syncs, list[str]]:
    """The node counts and sync places to try, and a warning if they are not all."""
    transients = list(range(1, problem.max_transient + 1))
    # The last job is always followed by the closing sync. One sync covers a whole stretch of a
    # loop only if it is of the loop's state.
    states = set(problem.template.aliases.values())
    worthy = (o.job for o in jobs[:-1] if o.repeats == 1 or o.job.output in states)
    places = tuple(sorted({j.number for j in worthy if not problem.template.is_always_synced(j)}))
    if len(jobs) <= FULL_SEARCH_JOBS:
        return transients, places, []
    transients = np.unique(np.geomspace(1, problem.max_transient, 24).round()).astype(int).tolist()
    if len(places) > MAX_SYNC_CHOICES:
        spread = np.linspace(-1, len(places), MAX_SYNC_CHOICES + 2)[1:-1]
        places = tuple(places[round(at)] for at in spread)
    warning = (
        f"The program is long, so the search tried {len(transients)} node counts and "
        f"{len(places)} places for syncs. A slightly cheaper plan may lie between them."
    )
    return transients, places, [warning]


def _promising(cells: list[Cell], sigma: float, baseline: Baseline) -> list[Cell]:
    """Cheapest first. Of bids that no trace tells apart, the lowest comes first."""
    found = [c for c in cells if c.expected_cost < baseline.cost and c.p_within_budget >= sigma]
    return sorted(found, key=lambda cell: round(cell.expected_cost / baseline.cost, 9))


def _holds(plan: SpotPlan, least_chance: float, baseline: Baseline) -> bool:
    costs = plan.outcomes.cost
    standard_error = costs.std() / np.sqrt(len(costs))
    saves = costs.mean() + 2 * standard_error < baseline.cost * (1 - 1e-9)
    return bool(saves and plan.p_within_budget >= least_chance)


def _why_not_spot(problem: Problem, cells: list[Cell], baseline: Baseline) -> str:
    cheaper = [cell for cell in cells if cell.expected_cost < baseline.cost * (1 - 1e-9)]
    spot, on_demand = problem.market.start_price, problem.machine.on_demand_price
    if not cheaper:
        cause = (
            f"the spot price is {format_dollars(spot)} an hour, and on-demand only "
            f"{format_dollars(on_demand)}"
            if spot >= on_demand
            else "moving tiles and redoing lost work cost more than the spot nodes save"
        )
        return f"No plan with spot nodes is expected to be cheaper than the baseline: {cause}."
    safest = max(cell.p_within_budget for cell in cheaper)
    if safest < problem.sigma:
        return (
            f"Some plans with spot nodes are cheaper on average, but the safest of them stays "
            f"within the budget with probability {safest:.4g}, and {problem.sigma:g} is required. "
            "A larger delta or a smaller sigma would allow one."
        )
    return (
        "Some plans with spot nodes looked cheaper and safe enough, but none was both when "
        "checked on fresh price traces."
    )
