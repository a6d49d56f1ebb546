"""Planning from Python: `optimize`, and the advice that it returns."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, ParamSpec

from cumulon.api.problem import Posed, pose
from cumulon.optimizer.search.recommend import recommend
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sensitivity import WhatIf, what_ifs
from cumulon.reports.grid_csv import write_grid
from cumulon.reports.text.plan_summaries import advice_summary
from cumulon.reports.text.progress import progress_bar
from cumulon.reports.text.terminal import as_text
from cumulon.tiles.io.files import PathLike, make_folder

Terms = ParamSpec("Terms")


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
        from cumulon.reports.charts.figures import save_figure
        from cumulon.reports.charts.heatmaps import cost_heatmap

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

    def _repr_html_(self) -> str:
        from cumulon.reports.notebook import advice_html

        return advice_html(self)


def _solving(posing: Callable[Terms, Posed]) -> Callable[Terms, Advice]:
    def optimize(*program: Terms.args, **terms: Terms.kwargs) -> Advice:
        """Find the cheapest plan whose bill is within (1 + `delta`) times the baseline's with
        probability `sigma`.

        The baseline is the cheapest cluster of on-demand nodes alone that has `primary` nodes,
        meets the `deadline`, or both. `machine` may be a list, or names from a `catalog`.
        docs/planning.md and docs/markets.md have every keyword.
        """
        problem, baseline, _, seconds = posing(*program, **terms)
        with progress_bar("Planning") as on_progress:
            found = recommend(problem, on_progress, baseline=baseline)
        return Advice(**vars(replace(found, search_seconds=seconds + found.search_seconds)))

    # So that help() and editors show the keywords, which `backtest` shares.
    signature = inspect.signature(posing).replace(return_annotation=Advice)
    vars(optimize)["__signature__"], optimize.__qualname__ = signature, "optimize"
    return optimize


optimize = _solving(pose)
