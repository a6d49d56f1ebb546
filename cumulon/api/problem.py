"""Turns the keywords of `optimize` and `backtest` into the optimizer's problem."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from cumulon.language.program import Program, template_of
from cumulon.optimizer.billing import Billing, find_billing
from cumulon.optimizer.catalog import region_name
from cumulon.optimizer.catalog.aws import aws_types, with_spot_prices
from cumulon.optimizer.catalog.presets import PRESETS
from cumulon.optimizer.catalog.saved import Quotas, load_quotas
from cumulon.optimizer.catalog.shortlist import Machines, Shortlist, make_shortlist
from cumulon.optimizer.catalog.type_names import is_standard
from cumulon.optimizer.durations import Duration, optional_hours, parse_deadline
from cumulon.optimizer.markets import MarketSource, market_terms
from cumulon.optimizer.markets.histories.folders import Paths
from cumulon.optimizer.markets.market import Market, Traits
from cumulon.optimizer.markets.pool_choice import PoolChoice
from cumulon.optimizer.search.machines.survey import Survey, survey
from cumulon.optimizer.simulation.problem import Problem
from cumulon.plans.physical.store_policy import DEFAULT_POLICY, StorePolicy
from cumulon.plans.resources import Machine
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.io.locations import is_url
from cumulon.tiles.units import format_count


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The keywords of `optimize` and `backtest`, which are also the flags of their commands."""

    market: Market | Paths = "aws"
    machine: Machines | None = None
    primary: int | None = None
    deadline: Duration | datetime | None = None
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
    zones: str | Sequence[str] | None = None
    stand_ins: str = PoolChoice.rule
    one_bid: bool = False
    catalog: PathLike | None = None
    region: str | None = None
    transient_machine: Machine | PathLike | None = None
    max_delay: Duration | None = None
    max_transient: int = Problem.max_transient
    io_policy: str = DEFAULT_POLICY.io
    storage_primaries: bool = False
    task_spread: float | None = None
    model_error: float | None = None
    spot_quota: int | None = None
    on_demand_quota: int | None = None
    tile: int | None = None
    thorough: bool = False


class PreparedProblem(NamedTuple):
    survey: Survey
    source: MarketSource
    survey_seconds: float


def prepare_problem(
    program: Program, options: PlanOptions, source: MarketSource | None = None
) -> PreparedProblem:
    """`source` takes the place of the options' own market."""
    source = source or market_source(options)
    problem = _with_eligible_types(_problem(program, options, source), options, source)
    started = time.perf_counter()
    found = survey(problem, source.fit, source.has_one_price)
    return PreparedProblem(found, source, time.perf_counter() - started)


def market_source(options: PlanOptions) -> MarketSource:
    terms = market_terms(
        options.cycle,
        options.spot_price,
        options.interruptions_per_hour,
        options.boot_time,
        options.capacity_wait,
        options.max_lifetime,
    )
    return MarketSource(options.market, options.series, terms)


def _problem(program: Program, options: PlanOptions, source: MarketSource) -> Problem:
    shortlist = make_shortlist(_wanted_machines(options, source), options.catalog, options.region)
    notes, region, offer = shortlist.notes, options.region, shortlist.offer
    where = offer.region if offer else region and region_name(region)
    source.choose_pools(PoolChoice.of(shortlist.known, where, options.zones, options.stand_ins))
    machines, spot_machine = _machines(options, shortlist, source)
    if source.types:
        machines = _with_history_prices(machines, source, spot_machine)
    if source.known == "aws" and not source.has_price:
        if spot_machine:
            (spot_machine,), guessed = with_spot_prices((spot_machine,))
        else:
            machines, guessed = with_spot_prices(machines)
        notes += guessed
    market = source.fit(spot_machine or _spot_priced(machines)[0])
    traits = Traits.of(market)
    if region and traits.zone and region_name(region) != region_name(traits.zone):
        notes += (f"The on-demand prices are for {region}, but the spot prices for {traits.zone}.",)
    now = datetime.now()
    deadline = None if options.deadline is None else parse_deadline(options.deadline, now)
    is_listed = offer and any(machine.price_region for machine in machines)
    assumptions = [offer.dating(now.date(), not source.has_price)] if offer and is_listed else []
    quotas = load_quotas(offer.region) if offer and source.known == "aws" else None
    spot_quota, on_demand_quota = _quotas(options, quotas, assumptions)
    return Problem(
        template=template_of(program),
        machines=machines,
        market=market,
        billing=find_billing(traits.billing if options.billing is None else options.billing),
        primary=options.primary,
        deadline_hours=deadline.hours if deadline else None,
        deadline_at=deadline.at if deadline else None,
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
        model_error=options.model_error,
        spot_quota=spot_quota,
        on_demand_quota=on_demand_quota,
        input_urls=tuple(str(path) for path in program.loaded_paths if is_url(path)),
        zones_are_assumed=source.known == "aws" and not source.choice.zones,
        only_zones=source.named_zones,
        assumptions=tuple(assumptions),
        notes=notes,
    )


def _with_eligible_types(problem: Problem, options: PlanOptions, source: MarketSource) -> Problem:
    """Without the types that a spot price or a quota rules out."""
    machines, notes = problem.machines, problem.notes
    if not (source.has_one_price or problem.transient_machine or problem.chooses_spot_type):
        machines = _spot_priced(machines)
        if left_out := len(problem.machines) - len(machines):
            notes += (
                "Spot nodes beside primary nodes have their type, so the search and the baseline "
                f"leave out {format_count(left_out, 'type')} with no spot price.",
            )
    if (problem.spot_quota, problem.on_demand_quota) != (None, None) and options.machine is None:
        # The other families have quotas of their own, which are 0 on a fresh account.
        machines = tuple(each for each in machines if is_standard(each.name)) or machines
    if machines == problem.machines:
        return problem
    return replace(problem, machines=machines, notes=notes)


def _with_history_prices(
    machines: tuple[Machine, ...], source: MarketSource, spot_machine: Machine | None
) -> tuple[Machine, ...]:
    """Only a type that the history has can be rented as spot nodes."""
    types, stated = source.types, source.terms.spot_price
    if stated and not spot_machine and len(machines) > 1:
        raise BadValueError("spot_price is for one machine type: name it with --machine")
    return tuple(
        replace(each, spot_price=(types[name] or each.spot_price) if name in types else None)
        for each in machines
        for name in [each.name.lower()]
    )


def _spot_priced(machines: tuple[Machine, ...]) -> tuple[Machine, ...]:
    """All of them, if none has a spot price."""
    return tuple(machine for machine in machines if machine.spot_price) or machines


def _wanted_machines(options: PlanOptions, source: MarketSource) -> Machines | None:
    """None stands for a whole catalogue."""
    if options.machine is not None or options.catalog is not None:
        return options.machine
    if (name := source.instance_type.lower()) in PRESETS or name in aws_types():
        return name
    if listed := [each for each in source.types if each in PRESETS or each in aws_types()]:
        return listed
    if source.types:
        cause = f"none of the history's types is built in ({', '.join(source.types)})"
    elif isinstance(source.known, str) and source.known != "aws":
        cause = f"the built-in catalogue is AWS's, and the market is {source.known}"
    elif source.has_price or options.on_demand_price is not None:
        cause = "the price is for one type" + (f", {name}, that is not built in" if name else "")
    else:
        return None
    raise BadValueError(f"{cause}: name a machine with --machine, or give a --catalog")


def _machines(
    options: PlanOptions, shortlist: Shortlist, source: MarketSource
) -> tuple[tuple[Machine, ...], Machine | None]:
    """The types that on-demand nodes may have, and the spot nodes' type if it is fixed."""
    machines, spot_machine = shortlist.machines, None
    if (price := options.on_demand_price) is not None:
        if len(machines) > 1:
            raise BadValueError("on_demand_price is for one machine type, and there are several")
        priced = replace(
            machines[0], on_demand_price=price, price_is_assumed=False, price_region=None
        )
        machines = (
            replace(priced, description=f"{priced.description} The user has stated another price."),
        )
    if options.transient_machine is not None:
        spot_machine = shortlist.find(options.transient_machine)
    elif len(machines) > 1:
        # Whichever type the baseline takes, the market's prices are for just one.
        spot_machine = shortlist.known.get(source.instance_type.lower())
    if (spread := options.task_spread) is not None:
        machines = tuple(replace(each, task_spread=spread) for each in machines)
        spot_machine = spot_machine and replace(spot_machine, task_spread=spread)
    return machines, spot_machine


def _quotas(
    options: PlanOptions, saved: Quotas | None, assumptions: list[str]
) -> tuple[int | None, int | None]:
    """Of spot and of on-demand vCPUs. It adds a sentence to `assumptions` for each saved one."""
    found = []
    for kind, given, known in (
        ("spot", options.spot_quota, saved.spot_vcpus if saved else None),
        ("on-demand", options.on_demand_quota, saved.on_demand_vcpus if saved else None),
    ):
        found.append(known if given is None else given)
        if saved and given is None and known is not None:
            assumptions.append(
                f"The plan keeps to the quota of {known:,} {kind} vCPUs that {saved.region} had on "
                f"{saved.read_on}; --{kind}-quota sets another."
            )
    return found[0], found[1]
