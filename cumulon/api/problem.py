"""Turns the keywords of `optimize` and `backtest` into the optimizer's problem."""

import time
from dataclasses import replace
from typing import NamedTuple

from cumulon.language.program import Program, template_of
from cumulon.optimizer.billing import Billing, find_billing
from cumulon.optimizer.catalog import region_name
from cumulon.optimizer.catalog.presets import STATED_PRICE
from cumulon.optimizer.catalog.shortlist import Machines, make_shortlist
from cumulon.optimizer.durations import Duration, optional_hours
from cumulon.optimizer.markets import MarketSource, market_terms
from cumulon.optimizer.markets.market import Market, Traits
from cumulon.optimizer.search.baselines import choose_baseline
from cumulon.optimizer.simulation.problem import Problem
from cumulon.optimizer.simulation.sizing import OnDemand
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import PathLike


class PreparedProblem(NamedTuple):
    problem: Problem
    baseline: OnDemand
    source: MarketSource
    baseline_search_seconds: float


def prepare_problem(
    program: Program,
    *,
    market: Market | PathLike,
    machine: Machines | None = None,
    primary: int | None = None,
    deadline: Duration | None = None,
    delta: float = Problem.delta,
    sigma: float = Problem.sigma,
    billing: Billing | str | None = None,
    simulations: int = Problem.simulations,
    seed: int = Problem.seed,
    on_demand_price: float | None = None,
    series: str | None = None,
    cycle: str | None = None,
    spot_price: float | None = None,
    interruptions_per_hour: float | None = None,
    boot_time: Duration | None = None,
    capacity_wait: Duration | None = None,
    max_lifetime: Duration | None = None,
    one_bid: bool = False,
    catalog: PathLike | None = None,
    region: str | None = None,
    transient_machine: Machine | PathLike | None = None,
    max_delay: Duration | None = None,
    max_transient: int = Problem.max_transient,
    io_policy: str = DEFAULT_POLICY.io,
    storage_primaries: bool = False,
    task_spread: float | None = None,
    tile: int | None = None,
    thorough: bool = False,
) -> PreparedProblem:
    """The keywords and their defaults are those of `optimize`."""
    shortlist = make_shortlist(machine, catalog, region)
    terms = market_terms(
        cycle, spot_price, interruptions_per_hour, boot_time, capacity_wait, max_lifetime
    )
    source, machines = MarketSource(market, series, terms), shortlist.machines
    if on_demand_price is not None:
        if len(machines) > 1:
            raise BadValueError("on_demand_price is for one machine type, and there are several")
        priced = replace(machines[0], on_demand_price=on_demand_price, price_is_assumed=False)
        machines = (replace(priced, description=f"{priced.description} {STATED_PRICE}"),)
    spot_machine = None if transient_machine is None else shortlist.find(transient_machine)
    if spot_machine is None and len(machines) > 1:
        # Whichever type the baseline takes, the market's prices are for just one.
        spot_machine = shortlist.known.get(source.instance_type.lower())
    if task_spread is not None:
        machines = tuple(replace(each, task_spread=task_spread) for each in machines)
        spot_machine = spot_machine and replace(spot_machine, task_spread=task_spread)
    if not (source.has_price or spot_machine):
        machines = tuple(each for each in machines if each.spot_price) or machines
    prices = source.fit(spot_machine or machines[0])
    notes, zone = shortlist.notes, Traits.of(prices).zone
    if region and zone and region_name(region) != region_name(zone):
        notes += (f"The on-demand prices are for {region}, but the spot prices for {zone}.",)
    problem = Problem(
        template=template_of(program),
        machines=machines,
        market=prices,
        billing=find_billing(Traits.of(prices).billing if billing is None else billing),
        primary=primary,
        deadline_hours=optional_hours("the deadline", deadline),
        transient_machine=spot_machine,
        max_delay_hours=optional_hours("max_delay", max_delay),
        policy=StorePolicy(io_policy, bool(storage_primaries)),
        max_transient=max_transient,
        delta=delta,
        sigma=sigma,
        simulations=simulations,
        seed=seed,
        tile=tile,
        thorough=thorough,
        one_bid=bool(one_bid),
        notes=notes,
    )
    started, baseline = time.perf_counter(), choose_baseline(problem)
    if not source.has_price:
        problem = replace(problem, market=source.fit(spot_machine or baseline.machine))
    return PreparedProblem(problem, baseline, source, time.perf_counter() - started)
