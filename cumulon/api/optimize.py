"""Planning from Python: `optimize`, and the advice that it returns."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from cumulon.api.problem import PlanOptions, prepare_problem
from cumulon.language.program import Program
from cumulon.optimizer.search.recommend import recommend
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf, what_ifs
from cumulon.reports.grid_csv import write_grid
from cumulon.reports.text.plan_summaries import advice_summary
from cumulon.reports.text.progress import progress_bar
from cumulon.reports.text.terminal import as_text
from cumulon.tiles.io.files import PathLike, make_folder


class Advice(Recommendation):
    """What to rent and where to sync, with what it should cost. Print it for a summary.

    Each key of the recommendation in `to_dict`, such as `expected_cost`, is an attribute too.

    Attributes
    ----------
    baseline : Baseline
        The `machine`, `primary` nodes, `store`, `hours` and `cost` without spot nodes.
    budget : float
        The baseline's cost times (1 + `delta`), in US dollars.
    frontier : list
        Plans that trade expected cost against risk, the cheapest first.
    warnings : list of str
        What the figures should not be trusted for.
    search_seconds : float
        How long the search took.

    Examples
    --------
    >>> A = cm.placeholder((20_000, 20_000))
    >>> options = dict(machine="c1.medium", primary=3, max_transient=2, simulations=100)
    >>> advice = cm.optimize(cm.Program(B=A @ A), market="ec2-2014", one_bid=True, **options)
    >>> advice.plan.primary, advice.p_within_budget >= 0.9
    (3, True)
    """

    @cached_property
    def sensitivity(self) -> list[WhatIf]:
        """What a harsher market or slower machines would change. It takes two short searches."""
        return what_ifs(self)

    def to_dict(self) -> dict[str, Any]:
        """What `cumulon plan --json` prints."""
        return super().to_dict() | {"sensitivity": [row._asdict() for row in self.sensitivity]}

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page.

        Parameters
        ----------
        path : str or Path
            The file to write.
        """
        from cumulon.reports.page import write_report

        write_report(self, self.sensitivity, path)

    def heatmap(self, path: PathLike) -> None:
        """Plot expected cost over bid and node count.

        Parameters
        ----------
        path : str or Path
            The file to write. Its extension, such as .png or .svg, names the format.
        """
        from cumulon.reports.charts.figures import save_figure
        from cumulon.reports.charts.heatmaps import cost_heatmap

        save_figure(cost_heatmap(self), path)

    def save(self, folder: PathLike) -> None:
        """Write plan.json, report.html, heatmap.png and grid.csv.

        Parameters
        ----------
        folder : str or Path
            It is made if it does not exist.
        """
        folder = make_folder(folder)
        self.plan.save(folder / "plan.json")
        write_grid(self, folder / "grid.csv")
        self.heatmap(folder / "heatmap.png")
        self.report(folder / "report.html")

    def __repr__(self) -> str:
        return as_text(advice_summary(self))

    def _repr_html_(self) -> str:
        from cumulon.reports.notebook import advice_html

        return advice_html(self)


def optimize(program: Program, **options: Any) -> Advice:
    """Find the cheapest plan that keeps a budget with a given probability.

    The baseline is the cheapest cluster of on-demand nodes alone that has `primary` nodes, meets
    the `deadline`, or both. With `primary=0` and no deadline, it is the fastest whose bill is
    within 10% of the cheapest, and a plan may take twice its time.

    The budget is (1 + `delta`) times the baseline's cost. All parameters but `program` are
    keywords, and `market` is required. docs/planning.md has their defaults.

    Parameters
    ----------
    program : Program
        Its inputs may be placeholders, since only shapes and densities matter.
    market : str, Path or Market
        A preset such as "aws", a history or model file, or your own model.
    machine, transient_machine : str, Path or Machine
        Presets, profiles or catalogue names. `machine` may be a list to choose from.
    primary : int
        The number of on-demand nodes. With 0, all workers are spot nodes and the store is a bucket.
    store : {"nodes", "bucket"}
        Where synced tiles are safe from a hit. By default, the cheaper; on "ec2-2014", the nodes.
    deadline : str or timedelta
        Such as "90m".
    delta, sigma : float
        The budget's margin over the baseline, and the least probability of keeping it.
    billing : str or Billing
        How time is rounded and charged. By default, the market's own rule.
    simulations, seed : int
        The number of simulated price traces, and their seed.
    catalog, region, on_demand_price, task_spread
        Where machine types and their figures come from; see docs/machines.md.
    series, cycle, spot_price, interruptions_per_hour, boot_time, capacity_wait, max_lifetime
        Choose from the market or add to it; see docs/markets.md.
    one_bid, max_delay, max_transient, io_policy, storage_primaries, tile, thorough
        Which plans are tried; see docs/planning.md.

    Returns
    -------
    Advice

    Examples
    --------
    >>> A = cm.placeholder((20_000, 20_000))
    >>> options = dict(machine="c1.medium", primary=3, max_transient=2, simulations=100)
    >>> advice = cm.optimize(cm.Program(B=A @ A), market="ec2-2014", one_bid=True, **options)
    >>> advice.expected_cost < advice.baseline.cost
    True
    """
    problem, baseline, _, seconds = prepare_problem(program, PlanOptions(**options))
    with progress_bar("Planning") as on_progress:
        found = recommend(problem, on_progress, baseline=baseline)
    return Advice(**vars(replace(found, search_seconds=seconds + found.search_seconds)))
