"""Turns the keywords of `optimize` and `backtest` into the optimizer's problem."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from cumulon.language.program import Program, template_of
from cumulon.optimizer.billing import Billing, find_billing
from cumulon.optimizer.catalog import region_name
from cumulon.optimizer.catalog.presets import STATED_PRICE
from cumulon.optimizer.catalog.shortlist import Machines, Shortlist, make_shortlist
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


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The keywords of `optimize` and `backtest`, which are also the flags of their commands."""

    market: Market | PathLike
    machine: Machines | None = None
    primary: int | None = None
    deadline: Duration | None = None
    store: str | None = None
    delta: float = Problem.delta
    sigma: float = Problem.sigma
    billing: Billing | str | None = None
    simulations: int = Problem.simulations
    seed: int = Problem.seed
    on_demand_price: float | None = None
    series: str | None = None
    cycle: str | None = None
    spot_price: float | None = None
    interruptions_per_hour: float | None = None
    boot_time: Duration | None = None
    capacity_wait: Duration | None = None
    max_lifetime: Duration | None = None
    one_bid: bool = False
    catalog: PathLike | None = None
    region: str | None = None
    transient_machine: Machine | PathLike | None = None
    max_delay: Duration | None = None
    max_transient: int = Problem.max_transient
    io_policy: str = DEFAULT_POLICY.io
    storage_primaries: bool = False
    task_spread: float | None = None
    tile: int | None = None
    thorough: bool = False


class PreparedProblem(NamedTuple):
    problem: Problem
    baseline: OnDemand
    source: MarketSource
    baseline_search_seconds: float


def prepare_problem(program: Program, options: PlanOptions) -> PreparedProblem:
    shortlist = make_shortlist(options.machine, options.catalog, options.region)
    terms = market_terms(
        options.cycle,
        options.spot_price,
        options.interruptions_per_hour,
        options.boot_time,
        options.capacity_wait,
        options.max_lifetime,
    )
    source = MarketSource(options.market, options.series, terms)
    machines, spot_machine = _machines(options, shortlist, source)
    market = source.fit(spot_machine or machines[0])
    notes, traits, region = shortlist.notes, Traits.of(market), options.region
    if region and traits.zone and region_name(region) != region_name(traits.zone):
        notes += (f"The on-demand prices are for {region}, but the spot prices for {traits.zone}.",)
    problem = Problem(
        template=template_of(program),
        machines=machines,
        market=market,
        billing=find_billing(traits.billing if options.billing is None else options.billing),
        primary=options.primary,
        deadline_hours=optional_hours("the deadline", options.deadline),
        transient_machine=spot_machine,
        max_delay_hours=optional_hours("max_delay", options.max_delay),
        policy=StorePolicy(options.io_policy, bool(options.storage_primaries)),
        store=options.store,
        max_transient=options.max_transient,
        delta=options.delta,
        sigma=options.sigma,
        simulations=options.simulations,
        seed=options.seed,
        tile=options.tile,
        thorough=options.thorough,
        one_bid=bool(options.one_bid),
        notes=notes,
    )
    started, baseline = time.perf_counter(), choose_baseline(problem)
    if not source.has_price:
        problem = replace(problem, market=source.fit(spot_machine or baseline.machine))
    return PreparedProblem(problem, baseline, source, time.perf_counter() - started)


def _machines(
    options: PlanOptions, shortlist: Shortlist, source: MarketSource
) -> tuple[tuple[Machine, ...], Machine | None]:
    """The types that on-demand nodes may have, and the spot nodes' type if it is fixed."""
    machines, spot_machine = shortlist.machines, None
    if (price := options.on_demand_price) is not None:
        if len(machines) > 1:
            raise BadValueError("on_demand_price is for one machine type, and there are several")
        priced = replace(machines[0], on_demand_price=price, price_is_assumed=False)
        machines = (replace(priced, description=f"{priced.description} {STATED_PRICE}"),)
    if options.transient_machine is not None:
        spot_machine = shortlist.find(options.transient_machine)
    elif len(machines) > 1:
        # Whichever type the baseline takes, the market's prices are for just one.
        spot_machine = shortlist.known.get(source.instance_type.lower())
    if (spread := options.task_spread) is not None:
        machines = tuple(replace(each, task_spread=spread) for each in machines)
        spot_machine = spot_machine and replace(spot_machine, task_spread=spread)
    if not (source.has_price or spot_machine):
        machines = tuple(each for each in machines if each.spot_price) or machines
    return machines, spot_machine
