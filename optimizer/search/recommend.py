"""From a problem to a recommendation: the baseline, the search, and a check on fresh traces."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.search.caveats import cautions
from cumulon.optimizer.search.curve_search import CurveSearch
from cumulon.optimizer.search.grid_search import GridSearch
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.replay_search import ReplaySearch
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.search.validation import Validator
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.sizing import OnDemand, Sizer
from cumulon.tiles.errors import TooLargeError
from cumulon.tiles.units import format_count, format_dollars, format_hours

ONE_BID_RATIOS = (0.75, 1.25, 1.5, 2)
RESERVE_RATIOS = (0, 1 / 8, 1 / 4, 1 / 2)
SHOWN_RATIOS = (0, 1 / 2, 2, 4)
"""Other counts of primary nodes, over the baseline's."""
DELAYS = 12
LATEST_DELAY_SHARE = 0.9
"""Of the time that the primary nodes need alone."""
EARLIER_AIMS = 0.8, 0.65
WORTH_AN_EARLIER_AIM = 0.9
"""The most that a late plan may cost, over the best that is in time."""
WORTH_A_CHANGE = 0.01
"""Of the cost: a smaller gain from other primary nodes, or from waiting, may be noise."""


def make_search(
    problem: Problem, clusters: Clusters, budget: float, delay_hours: float = 0, rough: bool = False
) -> GridSearch:
    kind = CurveSearch if problem.has_curves else ReplaySearch
    return kind(problem, clusters, budget, delay_hours, rough)


def recommend(
    problem: Problem,
    on_progress: Callable[[float], None] = lambda _: None,
    rough: bool = False,
    *,
    baseline: OnDemand,
    clusters: Clusters | None = None,
    on_demand_options: Sequence[OnDemand] = (),
) -> Recommendation:
    """With `clusters`, no other store or primary nodes are tried."""
    started = time.perf_counter()
    problem, budget = problem.with_baseline(baseline.hours), problem.budget(baseline.cost)
    clusters, rivals = (clusters, {}) if clusters else _choose_clusters(problem, baseline, budget)
    delay_hours = _choose_delay(problem, clusters, budget)
    search = make_search(problem, clusters, budget, delay_hours, rough).run(on_progress)
    search = _with_best_aim(search, baseline.cost)
    problem = search.problem

    # Under a time limit the baseline is a fast cluster, and a slower one may be cheaper.
    in_time = (o for o in on_demand_options if problem.has_time_limit and o.is_in_time(problem))
    lean = min([baseline, *in_time], key=lambda option: option.cost)
    validator, lean_chance = (
        Validator(search, lean.cost, budget),
        lean.outcomes.chance_within(budget),
    )
    winner, kept = (
        validator.winner(problem.least_chance),
        f"with probability {problem.sigma:g} or more",
    )
    least_chance = problem.least_chance
    if not winner and lean_chance < problem.sigma:
        winner, kept = validator.winner(lean_chance), "as surely as on-demand nodes do"
        least_chance = lean_chance
    cheapest = min(search.cells, key=lambda cell: cell.expected_cost, default=None)
    outcomes, workload = (winner or lean).outcomes, (winner or lean).workload
    if winner:
        reason = (
            f"Of the {format_count(len(search.cells), 'plan')} with spot nodes that the search "
            f"priced in its last round, this is the cheapest that keeps the budget {kept}, as far "
            "as the simulation can tell them apart."
        )
    else:
        reason = _why_not_spot(search, lean, min(problem.sigma, lean_chance))
    if (types := len(problem.machines)) > 1:
        if barred := sum(not problem.quotas_allow_spot(machine) for machine in problem.machines):
            reason += (
                f" The quotas allow no spot plan on {barred:,} of the types, so larger quotas may "
                "lower the bill."
            )
        reason = f"The search compared {types:,} machine types. {reason}"
    return Recommendation(
        problem=problem,
        profile=workload.machines[0],
        transient_profile=clusters.transient_machine,
        baseline_option=baseline,
        on_demand_options=on_demand_options,
        outcomes=outcomes,
        validator=validator,
        budget=budget,
        workload=workload,
        spot=winner,
        examined=winner or (validator.examine(cheapest) if cheapest else None),
        reason=reason,
        grid=_grid(search, budget),
        clusters=clusters,
        rival_grids=rivals,
        frontier=validator.frontier(lean.outcomes, winner, least_chance),
        warnings=cautions(search, outcomes, workload, budget),
        search_seconds=time.perf_counter() - started,
    )


def _with_best_aim(search: GridSearch, baseline_cost: float) -> GridSearch:
    """Where losses are frequent, a policy that aims at the time limit itself is too often late."""

    def least_cost(each: GridSearch, in_time: bool = True) -> float:
        costs = (cell.expected_cost for cell in each.cells if cell.meets_deadline or not in_time)
        return min([baseline_cost, *costs])

    best, problem = search, search.problem
    for share in EARLIER_AIMS if problem.time_limit_hours and not search.clusters.primary else ():
        if least_cost(search, in_time=False) > WORTH_AN_EARLIER_AIM * least_cost(best):
            break
        earlier = replace(problem, aim_share=share)
        search = make_search(earlier, search.clusters, search.budget, rough=search.is_rough).run()
        best = min(best, search, key=least_cost)
    return best


def _choose_clusters(
    problem: Problem, baseline: OnDemand, budget: float
) -> tuple[Clusters, dict[int, list[Cell]]]:
    """The store and the primary nodes. Also returns the grids of other counts for that store: those
    that lost or, where there is no bid, a few to show."""

    def grid(clusters: Clusters) -> list[Cell]:
        return _grid(make_search(problem, clusters, budget, rough=True).run(), budget)

    # The primary nodes win a tie, since a run on them needs no bucket.
    options = [
        clusters
        for store in problem.stores
        for clusters in _clusters(problem, baseline, store, _counts(problem, baseline, store))
    ]
    grids = {clusters: grid(clusters) for clusters in options} if len(options) > 1 else {}
    best = options[_first_among_equals(list(grids.values()), problem)] if grids else options[0]
    if problem.primary and not Traits.of(problem.market).has_bidding:
        shown = {max(math.ceil(best.primary * ratio), 1) for ratio in SHOWN_RATIOS} - {best.primary}
        grids |= {
            each: grid(each) for each in _clusters(problem, baseline, best.store, sorted(shown))
        }
    rivals = (each for each in grids if each is not best and each.store == best.store)
    return best, {each.primary: grids[each] for each in rivals}


def _counts(problem: Problem, baseline: OnDemand, store: str) -> list[int]:
    """A deadline allows other counts of primary nodes than the baseline's: more leave time for a
    recovery, and fewer leave more of the work to spot nodes."""
    if problem.primary is not None:
        return [problem.primary]
    count = baseline.nodes
    if problem.one_bid:
        others = {math.ceil(count * ratio) for ratio in ONE_BID_RATIOS} | {count - 1, count + 1}
        others -= {0}
    elif store == "bucket":
        # The reserve does the primary nodes' work when it must, and costs nothing otherwise.
        return [0]
    else:
        others = {max(math.ceil(count * ratio), 1) for ratio in RESERVE_RATIOS}
    return [count, *sorted(others - {count})]


def _clusters(
    problem: Problem, baseline: OnDemand, store: str, counts: list[int]
) -> Iterator[Clusters]:
    """For those counts of primary nodes that can run the program."""
    for nodes in counts:
        if not nodes or (nodes, store) == (baseline.nodes, baseline.store):
            yield Clusters(problem, baseline, has_primaries=nodes > 0)
        elif nodes <= problem.most_nodes(baseline.machine):
            with suppress(TooLargeError):
                alone = Sizer(problem, baseline.machine, store).exactly(nodes)
                if not problem.one_bid or alone.worst_hours <= (problem.allowed_hours or math.inf):
                    yield Clusters(problem, alone, baseline.nodes)


def _choose_delay(problem: Problem, clusters: Clusters, budget: float) -> float:
    if not (problem.max_delay_hours and clusters.primary):
        return 0
    latest = min(problem.max_delay_hours, LATEST_DELAY_SHARE * clusters.alone.hours)
    delays = np.linspace(0, latest, DELAYS + 1).tolist()
    grids = [
        _grid(make_search(problem, clusters, budget, delay, rough=True).run(), budget)
        for delay in delays
    ]
    return float(delays[_first_among_equals(grids, problem)])


def _first_among_equals(grids: list[list[Cell]], problem: Problem) -> int:
    """The index of the first grid whose best plan is about as cheap as any."""
    timely = [[c for c in cells if c.transient and c.meets_deadline] for cells in grids]
    safe = [[c for c in cells if c.is_feasible(problem.least_chance)] for cells in timely]
    costs = np.array(
        [
            min((c.expected_cost for c in cells), default=np.inf)
            for cells in (safe if any(safe) else timely)
        ]
    )
    return int(np.argmax(costs <= (1 + WORTH_A_CHANGE) * costs.min()))


def _grid(search: GridSearch, budget: float) -> list[Cell]:
    """The search's cells, and a column for no spot nodes: without primary nodes, the baseline."""
    alone, bids = (
        search.clusters.alone,
        sorted({c.bid for c in search.cells}) or search.usual_bids,
    )
    is_in_time = alone.worst_hours <= (search.problem.allowed_hours or math.inf)
    figures = alone.cost, alone.outcomes.chance_within(budget), is_in_time
    return [Cell(0, bid, (), *figures) for bid in bids] + search.cells


def _why_not_spot(search: GridSearch, baseline: OnDemand, least_chance: float) -> str:
    problem = search.problem
    if not search.clusters.most_transient:
        return "The quotas leave no room for a spot node, with an on-demand one to fall back on."
    if not search.cells:
        return "No plan with spot nodes could run: their memory or their disks are too small."
    cheaper = [cell for cell in search.cells if cell.expected_cost < baseline.cost * (1 - 1e-9)]
    spot, on_demand = (
        problem.market.start_price,
        search.clusters.transient_machine.on_demand_price,
    )
    if not cheaper:
        overheads = "moving tiles and redoing lost work"
        if not search.clusters.primary:
            overheads = f"a machine for the scheduler, {overheads}"
        cause = (
            f"the spot price is {format_dollars(spot)} an hour, and on-demand only "
            f"{format_dollars(on_demand)}"
            if spot >= on_demand
            else f"{overheads} cost more than the spot nodes save"
        )
        text = "No plan with spot nodes is expected to be cheaper than on-demand nodes"
        hours = problem.allowed_hours or problem.time_limit_hours
        if spot >= on_demand or not hours:
            return f"{text}: {cause}."
        limit = "deadline" if problem.deadline_hours else "time limit"
        return (
            f"{text} within the {limit} of {format_hours(problem.start_up_hours + hours)}: "
            f"{cause}. A later --deadline may allow a cheaper plan."
        )
    if problem.time_limit_hours and not any(cell.meets_deadline for cell in cheaper):
        return (
            "Some plans with spot nodes are cheaper on average, but over 5% of their runs take "
            "more than twice the baseline's time. A deadline that is later than that may allow one."
        )
    if not any(cell.meets_deadline for cell in cheaper):
        return (
            "Some plans with spot nodes are cheaper on average, but a hit at a bad time would make "
            "each of them miss the deadline. A later deadline would allow one."
        )
    safest = max(cell.p_within_budget for cell in cheaper if cell.meets_deadline)
    if safest < least_chance:
        return (
            f"Some plans with spot nodes are cheaper on average, but the safest of them stays "
            f"within the budget with probability {safest:.4g}, and {problem.sigma:g} is required. "
            "A larger delta or a smaller sigma would allow one."
        )
    return (
        "Some plans with spot nodes looked cheaper and safe enough, but none was both when "
        "checked on fresh traces."
    )
