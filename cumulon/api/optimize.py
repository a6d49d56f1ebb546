"""Planning from Python: `optimize`, and the advice that it returns."""

from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from cumulon.api.next_step import commands_for
from cumulon.api.problem import PlanOptions, prepare_problem
from cumulon.language.program import Program
from cumulon.optimizer.search.alternatives import Alternative, alternatives
from cumulon.optimizer.search.plan_map import pick
from cumulon.optimizer.search.recommend import recommend
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf, what_ifs
from cumulon.reports.assumptions import chief_assumptions
from cumulon.reports.commands import Commands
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
        The `machine`, `primary` nodes, `store`, `hours`, `cost` and `bill` without spot nodes.
    budget : float
        The baseline's cost times (1 + `delta`), in US dollars.
    frontier : list
        The plans that no other beats in both expected cost and risk, the cheapest first.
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

    @classmethod
    def of(cls, found: Recommendation) -> "Advice":
        return cls(**{field.name: getattr(found, field.name) for field in fields(found)})

    @cached_property
    def sensitivity(self) -> list[WhatIf]:
        """What a harsher market or slower machines would change. It takes two short searches."""
        return what_ifs(self)

    @cached_property
    def alternatives(self) -> list[Alternative]:
        """All on demand, one big machine, and all spot with restarts, each where it can run."""
        return alternatives(self)

    @property
    def assumptions(self) -> list[str]:
        """Sentences on the prices' date, the rate of interruptions and the machines' speeds."""
        return chief_assumptions(self)

    @property
    def command(self) -> str:
        """What runs the plan, if the program is in program.py and the plan in plan.json."""
        return self.commands.run

    @cached_property
    def commands(self) -> Commands:
        """`cumulon plan` replaces them with ones that name its own files."""
        return commands_for(self)

    def pick(self, primary: int, transient: int, bid: float | None = None) -> "Advice":
        """Take another plan than the recommended one, such as a cell of the report's maps.

        It has the same baseline and budget. A plan that can miss the deadline is refused, and one
        that is too risky or too slow comes with a warning.

        Parameters
        ----------
        primary, transient : int
            The numbers of on-demand and of spot nodes.
        bid : float, optional
            In dollars an hour, on a market that takes bids. It is one of those in the report.

        Returns
        -------
        Advice
        """
        return Advice.of(pick(self, primary, transient, bid))

    def to_dict(self) -> dict[str, Any]:
        """What `cumulon plan --json` prints."""
        return super().to_dict() | {
            "alternatives": [row._asdict() for row in self.alternatives],
            "sensitivity": [row._asdict() for row in self.sensitivity],
            "assumptions": self.assumptions,
            "command": self.command,
        }

    def report(self, path: PathLike) -> None:
        """Write one self-contained HTML page. Pricing its maps takes a few seconds.

        Parameters
        ----------
        path : str or Path
            The file to write.
        """
        from cumulon.reports.plan_page import write_report

        write_report(self, self.alternatives, self.sensitivity, self.commands, path)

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
        return as_text(advice_summary(self, self.alternatives))

    def _repr_html_(self) -> str:
        from cumulon.reports.notebook import advice_html

        return advice_html(self)


def optimize(program: Program, **options: Any) -> Advice:
    """Find the cheapest plan that keeps a budget with a given probability.

    The baseline is the cheapest cluster of on-demand nodes alone that has `primary` nodes, meets
    the `deadline`, or both. With neither, it is the fastest whose bill is
    within 10% of the cheapest, and a plan may take twice its time.

    The budget is (1 + `delta`) times the baseline's cost. All parameters but `program` are
    optional keywords. docs/planning.md has their defaults.

    Parameters
    ----------
    program : Program
        Its inputs may be placeholders, since only shapes and densities matter.
    market : str, Path, list or Market
        A preset, by default "aws", a history or model file, several histories or their folder, or
        your own model.
    machine, transient_machine : str, Path or Machine
        Presets, profiles or catalogue names. `machine` may be a list to choose from, and by
        default is every type of the built-in catalogue.
    primary : int
        The number of on-demand nodes. With 0, all workers are spot nodes and the store is a bucket.
    store : {"nodes", "bucket"}
        Where synced tiles are safe from a hit. By default, the cheaper; on "ec2-2014", the nodes.
    deadline : str, timedelta or datetime
        Such as "90m" or "tomorrow 9:00".
    delta, sigma : float
        The budget's margin over the baseline, and the least probability of keeping it.
    billing : str or Billing
        How time is rounded and charged. By default, the market's own rule.
    simulations, seed : int
        The number of simulated price traces, and their seed.
    catalog, region, on_demand_price, task_spread, model_error
        Where machine types and their figures come from; see docs/machines.md.
    series, cycle, spot_price, interruptions_per_hour, boot_time, capacity_wait, max_lifetime
        Choose from the market or add to it; see docs/markets.md.
    zones, stand_ins
        The zones to use, and which other types may take the place of spot nodes; see
        docs/markets.md.
    one_bid, max_delay, max_transient, io_policy, storage_primaries, tile, thorough
        Which plans are tried; see docs/planning.md.
    spot_quota, on_demand_quota : int
        The most vCPUs to rent. By default, what `cumulon cloud check` last found.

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
    (problem, baseline, tried), _, seconds = prepare_problem(program, PlanOptions(**options))
    with progress_bar("Planning") as on_progress:
        found = recommend(problem, on_progress, baseline=baseline, on_demand_options=tried)
    return Advice.of(replace(found, search_seconds=seconds + found.search_seconds))
