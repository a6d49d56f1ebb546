"""Planning from Python: `optimize`, and the advice that it returns."""

import dataclasses

from cumulon.language.program import Program, template_of
from cumulon.optimizer.billing import Billing, find_billing
from cumulon.optimizer.deciding import recommend
from cumulon.optimizer.machines import Machine, find_machine
from cumulon.optimizer.markets import find_market
from cumulon.optimizer.markets.paths import Market
from cumulon.optimizer.problem import Problem
from cumulon.optimizer.recommendation import Recommendation
from cumulon.reports.grid_csv import write_grid
from cumulon.reports.progress import progress_bar
from cumulon.reports.terminal import advice_summary, as_text
from cumulon.tiles.files import PathLike, make_folder


class Advice(Recommendation):
    """What to rent and where to sync, with what it should cost. Print it for a summary."""

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page."""
        from cumulon.reports.page import write_report

        write_report(self, path)

    def heatmap(self, path: PathLike) -> None:
        """Plot expected cost over bid and node count, in the format that the extension names."""
        from cumulon.reports.plots import cost_heatmap, save_figure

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
    machine: Machine | PathLike,
    market: Market | PathLike,
    primary: int,
    delta: float = Problem.delta,
    sigma: float = Problem.sigma,
    billing: Billing | str = "fractional",
    simulations: int = Problem.simulations,
    seed: int = Problem.seed,
    on_demand_price: float | None = None,
    series: str | None = None,
    max_transient: int = Problem.max_transient,
    tile: int | None = None,
) -> Advice:
    """Find the cheapest plan whose bill is within (1 + `delta`) times the baseline's with
    probability `sigma`. The baseline runs on the `primary` on-demand nodes alone.
    """
    profile = find_machine(machine)
    if on_demand_price is not None:
        profile = dataclasses.replace(profile, on_demand_price=on_demand_price)
    problem = Problem(
        template=template_of(program),
        machine=profile,
        market=find_market(market, series),
        billing=find_billing(billing),
        primary=primary,
        max_transient=max_transient,
        delta=delta,
        sigma=sigma,
        simulations=simulations,
        seed=seed,
        tile=tile,
    )
    with progress_bar("Planning") as on_progress:
        return Advice(**vars(recommend(problem, on_progress)))
