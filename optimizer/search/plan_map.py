"""The plans around a recommendation, each priced in full, and the means to take one instead.

The search skips most of them and prices the rest roughly, so only a report or a pick pays for this.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cumulon.optimizer.markets.market import NO_BID
from cumulon.optimizer.search.caveats import cautions
from cumulon.optimizer.search.recommend import make_search
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sync_search import Cell
from cumulon.optimizer.search.validation import SpotPlan, Validator
from cumulon.optimizer.simulation.clusters import Clusters
from cumulon.optimizer.simulation.sizing import Sizer
from cumulon.tiles.errors import BadValueError, TooLargeError, real_number, whole_number

SIDE = 7
"""The most rows and columns. So many figures fit side by side on a phone."""
RATIOS = (1, 1 / 2, 2, 3 / 4, 4 / 3, 1 / 4, 4, 1 / 8, 8, 3, 6, 1 / 16, 16, 1 / 32, 32)
"""Of the recommended count or bid, the most wanted first."""
PRIMARY_SHARES = (1 / 8, 1 / 2)
"""Of the spot nodes of a plan that has no others."""


class MapCell(NamedTuple):
    primary: int
    transient: int
    bid: float | None
    syncs: list[int]
    expected_cost: float
    cost_p95: float
    p_within_budget: float
    expected_hours: float
    hours_p95: float
    is_in_time: bool
    """It is sure of the deadline, or keeps the time limit, if there is either."""
    is_in_doubt: bool
    """It costs less than the recommended plan, but fails one of the checks that a winner passes."""


_MAPS: WeakKeyDictionary[Recommendation, list[MapCell]] = WeakKeyDictionary()


def plan_map(advice: Recommendation) -> list[MapCell]:
    """A full grid, row by row: spot nodes by bids or, where there is no bid, by primary nodes.

    It is empty if no plan with spot nodes can run. Cells with the recommended primary nodes meet
    the recommendation's own traces."""
    advice = advice.recommended
    if advice not in _MAPS:
        _MAPS[advice] = _priced(advice) if advice.examined else []
    return _MAPS[advice]


def pick(advice: Recommendation, primary: int, transient: int, bid: float | None) -> Recommendation:
    """That plan in place of the recommended one, with the figures that the map has for it."""
    advice = advice.recommended
    if not advice.examined:
        raise BadValueError(f"there is no plan with spot nodes to pick. {advice.reason}")
    primary = whole_number("the on-demand nodes to pick", primary, min(advice.grid_primary, 1))
    most = advice.clusters.most_transient
    transient = whole_number("the spot nodes to pick (see --max-transient)", transient, 1, most)
    if (bid is None) == advice.has_bidding:
        raise BadValueError(f"this market {'needs a' if advice.has_bidding else 'takes no'} bid")
    bids = advice.validator.search.bids
    if bid is not None and real_number("the bid", bid) not in bids:
        raise BadValueError(f"pick one of the bids {', '.join(map(str, bids))}, not {bid}")
    if advice.spot and (primary, transient, bid) == (advice.primary, advice.transient, advice.bid):
        return advice
    validator = _validator(advice, primary)
    search = validator.search
    if not search.can_price(transient):
        raise TooLargeError(f"the program does not fit on {primary:,} + {transient:,} nodes")
    plan = _plan(advice, validator, transient, NO_BID if bid is None else bid)
    cell, objections = _described(advice, validator, plan), []
    if not cell.is_in_time:
        if advice.problem.deadline_hours:
            raise BadValueError("that plan can miss the deadline: pick another, or allow more time")
        objections.append("Over 5% of this plan's runs take more than twice the baseline's time.")
    if cell.p_within_budget < advice.required_chance:
        objections.append("This plan overruns the budget more often than sigma allows.")
    return replace(
        advice,
        problem=search.problem,
        profile=plan.workload.machines[0],
        outcomes=plan.outcomes,
        validator=validator,
        workload=plan.workload,
        spot=plan,
        examined=plan,
        reason="You picked this plan in place of the recommended one.",
        warnings=objections + cautions(search, plan.outcomes, plan.workload),
        picked_from=advice,
    )


def _priced(advice: Recommendation) -> list[MapCell]:
    assert advice.examined
    counts, own = _counts(advice), advice.validator
    if advice.has_bidding:
        bids = _around(advice.examined.cell.bid, {cell.bid for cell in own.search.cells})
        rows = [(own, bid) for bid in bids]
    else:
        rows = []
        for primary in _primaries(advice):
            with suppress(TooLargeError):
                rows.append((_validator(advice, primary), NO_BID))
    return [
        _described(advice, validator, _plan(advice, validator, count, bid))
        for validator, bid in rows
        if all(map(validator.search.can_price, counts))
        for count in counts
    ]


def _around(centre: float, values: Iterable[float]) -> list[float]:
    values = sorted(values)
    nearest = (min(values, key=lambda each: abs(math.log(each / centre / r))) for r in RATIOS)
    return sorted(list(dict.fromkeys(nearest))[:SIDE])


def _counts(advice: Recommendation) -> list[int]:
    """Those that the search tried, since their workloads are known, and more if it tried few."""
    assert advice.examined
    search, centre = advice.validator.search, advice.examined.cell.transient
    counts = {cell.transient for cell in search.cells}
    for ratio in RATIOS:
        count = min(math.ceil(centre * ratio), advice.clusters.most_transient)
        if len(counts) < SIDE and search.can_price(count):
            counts.add(count)
    return list(map(int, _around(centre, counts)))


def _primaries(advice: Recommendation) -> list[int]:
    assert advice.examined
    spot = advice.examined.cell.transient
    others = [*advice.rival_grids] or [1, 2, *(math.ceil(spot * each) for each in PRIMARY_SHARES)]
    return sorted(list(dict.fromkeys([advice.grid_primary, *others]))[:SIDE])


def _validator(advice: Recommendation, primary: int) -> Validator:
    """Other primary nodes make runs of another length, which need traces of their own."""
    if primary == advice.grid_primary:
        return advice.validator
    machine, store = advice.clusters.machine, advice.clusters.store
    problem = replace(advice.problem, primary=primary, time_limit_hours=None, aim_share=1)
    if primary > problem.most_nodes(machine):
        raise TooLargeError(f"the quota or the limit on nodes has no room for {primary:,}")
    alone = Sizer(problem, machine, store).exactly(primary)
    clusters = Clusters(problem, alone, advice.baseline.primary)
    delay_hours = advice.validator.search.delay_hours
    search = make_search(problem, clusters, advice.budget, delay_hours, rough=True)
    if not search.prepare(_counts(advice)):
        raise TooLargeError(f"the program does not fit beside {primary:,} on-demand nodes")
    return Validator(search, advice.baseline.cost, advice.budget)


def _plan(advice: Recommendation, validator: Validator, transient: int, bid: float) -> SpotPlan:
    if validator is advice.validator and advice.spot and advice.spot.cell[:2] == (transient, bid):
        return advice.spot
    syncs = validator.search.syncs_for(transient, bid)
    return validator.examine_like_winner(Cell(transient, bid, syncs, math.inf, 0))


def _described(advice: Recommendation, validator: Validator, plan: SpotPlan) -> MapCell:
    cell, workload, outcomes, *_ = plan
    problem, clusters = advice.problem, validator.search.clusters
    keeps_limit = outcomes.hours_p95 <= (problem.time_limit_hours or math.inf)
    is_cheaper = outcomes.expected_cost < advice.expected_cost
    return MapCell(
        clusters.primary,
        cell.transient,
        cell.stated_bid,
        [sync.job for sync in cell.syncs],
        outcomes.expected_cost,
        outcomes.cost_p95,
        outcomes.chance_within(advice.budget),
        problem.start_up_hours + float(outcomes.hours.mean()),
        problem.start_up_hours + outcomes.hours_p95,
        keeps_limit and clusters.is_in_time(workload, cell.syncs, outcomes),
        is_cheaper and not validator.is_sure_of(cell, problem.least_chance),
    )
