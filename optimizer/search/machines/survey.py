"""Which on-demand clusters are worth knowing of, and which type the spot nodes should have."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cumulon.optimizer.markets.market import Market
from cumulon.optimizer.search.machines.baselines import best_of, sized_options
from cumulon.optimizer.search.machines.type_search import TypeSearch
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.sizing import OnDemand
from cumulon.plans.resources import Machine

FEW_TYPES = 3
"""Up to so many are each sized in full."""


class Survey(NamedTuple):
    problem: Problem
    """With the spot nodes' type, and its market."""
    baseline: OnDemand
    options: list[OnDemand]
    """The on-demand clusters that were tried."""


def survey(
    problem: Problem,
    market_of: Callable[[Machine], Market] | None = None,
    has_one_price: bool = True,
) -> Survey:
    """`market_of` fits the market to the spot nodes' type, on which its pools depend even if it
    `has_one_price` for all types. Without it, the problem keeps its market."""
    problem.require_quota()
    has_many_types = len(problem.machines) > FEW_TYPES and not problem.thorough
    search = TypeSearch(problem) if has_many_types else None
    options = search.on_demand_options() if search else sized_options(problem)
    baseline, options = best_of(problem, options)
    if not has_one_price and len(problem.machines) > 1 and problem.chooses_spot_type:
        search = search or TypeSearch(problem)
        if found := search.best_for_spot(problem.with_baseline(baseline.hours), baseline):
            # Other types of node beside them could give other bits.
            primary = problem.primary if found.machine == baseline.machine else 0
            problem = replace(
                problem,
                primary=primary,
                transient_machine=found.machine,
                likely_transient=found.nodes,
            )
        elif not baseline.machine.spot_price:
            priced = next(machine for machine in problem.machines if machine.spot_price)
            problem = replace(problem, primary=0, transient_machine=priced)
    if market_of:
        market = market_of(problem.transient_machine_for(baseline.machine))
        problem = replace(problem, market=market)
    return Survey(problem, baseline, options)
