"""Planning from Python: `optimize`, and the advice that it returns."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from cumulon.language.program import Program, template_of
from cumulon.optimizer.billing import Billing, find_billing
from cumulon.optimizer.catalog import region_name
from cumulon.optimizer.deciding import recommend
from cumulon.optimizer.durations import Duration, parse_hours
from cumulon.optimizer.markets import find_market
from cumulon.optimizer.markets.paths import Market
from cumulon.optimizer.problem import Problem
from cumulon.optimizer.recommendation import Recommendation
from cumulon.optimizer.sensitivity import WhatIf, what_ifs
from cumulon.optimizer.shortlist import Machines, make_shortlist
from cumulon.plans.machine import Machine
from cumulon.plans.policy import USUAL_POLICY, StorePolicy
from cumulon.reports.grid_csv import write_grid
from cumulon.reports.progress import progress_bar
from cumulon.reports.terminal import advice_summary, as_text
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.files import PathLike, make_folder


class Advice(Recommendation):
    """What to rent and where to sync, with what it should cost. Print it for a summary."""

    @cached_property
    def sensitivity(self) -> list[WhatIf]:
        """What a harsher market or slower machines would change. It takes two short searches."""
        return what_ifs(self)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"sensitivity": [row._asdict() for row in self.sensitivity]}

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page."""
        from cumulon.reports.page import write_report

        write_report(self, self.sensitivity, path)

    def heatmap(self, path: PathLike) -> None:
        """Plot expected cost over bid and node count, in the format that the extension names."""
        from cumulon.reports.figures import save_figure
        from cumulon.reports.heatmaps import cost_heatmap

        save_figure(cost_heatmap(self), path)

    def save(self, folder: PathLike) -> None:
        """Write plan.json, report.html, heatmap.png and grid.csv."""
        folder = make_folder(folder)
        self.plan.save(folder / "plan.json")
        write_grid(self, folder / "grid.csv")
        self.heatmap(folder / "heatmap.png")
        self.report(folder / "report.html")

    def __repr__(self) -> str:
        return as_text(advice_summary(self))


def optimize(
    program: Program,
    *,
    market: Market | PathLike,
    machine: Machines | None = None,
    primary: int | None = None,
    deadline: Duration | None = None,
    delta: float = Problem.delta,
    sigma: float = Problem.sigma,
    billing: Billing | str = "fractional",
    simulations: int = Problem.simulations,
    seed: int = Problem.seed,
    on_demand_price: float | None = None,
    series: str | None = None,
    cycle: str | None = None,
    catalog: PathLike | None = None,
    region: str | None = None,
    transient_machine: Machine | PathLike | None = None,
    max_delay: Duration | None = None,
    max_transient: int = Problem.max_transient,
    io_policy: str = USUAL_POLICY.io,
    storage_primaries: bool = False,
    task_spread: float | None = None,
    tile: int | None = None,
    thorough: bool = False,
) -> Advice:
    """Find the cheapest plan whose bill is within (1 + `delta`) times the baseline's with
    probability `sigma`.

    The baseline is the cheapest cluster of on-demand nodes alone that has `primary` nodes, meets
    the `deadline`, or both. `machine` may be a list, or names from a `catalog`. docs/planning.md
    has every keyword.
    """
    shortlist, prices = make_shortlist(machine, catalog, region), find_market(market, series, cycle)
    machines = shortlist.machines
    if on_demand_price is not None:
        if len(machines) > 1:
            raise BadValueError("on_demand_price is for one machine type, and there are several")
        machines = (replace(machines[0], on_demand_price=on_demand_price, price_is_assumed=False),)
    spot_machine = None if transient_machine is None else shortlist.find(transient_machine)
    if spot_machine is None and len(machines) > 1:
        # Whichever type the baseline takes, the market's prices are for just one.
        spot_machine = shortlist.known.get(getattr(prices, "instance_type", "").lower())
    if task_spread is not None:
        machines = tuple(replace(each, task_spread=task_spread) for each in machines)
        spot_machine = spot_machine and replace(spot_machine, task_spread=task_spread)
    notes, zone = shortlist.notes, getattr(prices, "zone", "")
    if region and zone and region_name(region) != region_name(zone):
        notes += (f"The on-demand prices are for {region}, but the spot prices for {zone}.",)
    problem = Problem(
        template=template_of(program),
        machines=machines,
        market=prices,
        billing=find_billing(billing),
        primary=primary,
        deadline_hours=None if deadline is None else parse_hours("the deadline", deadline),
        transient_machine=spot_machine,
        max_delay_hours=None if max_delay is None else parse_hours("max_delay", max_delay),
        policy=StorePolicy(io_policy, bool(storage_primaries)),
        max_transient=max_transient,
        delta=delta,
        sigma=sigma,
        simulations=simulations,
        seed=seed,
        tile=tile,
        thorough=thorough,
        notes=notes,
    )
    with progress_bar("Planning") as on_progress:
        return Advice(**vars(recommend(problem, on_progress)))
