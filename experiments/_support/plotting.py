"""What the experiments' plots share."""

import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cumulon.optimizer.search.validation import SpotPlan
from cumulon.reports.charts.figures import INK, money, money_ticks

FOLDER = Path(__file__).parents[2] / "docs" / "figures"
DPI = 90


def panels(rows: int, columns: int, **shared: bool) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(8, 1.2 + 2.6 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **shared)  # type: ignore[call-overload]
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat)


def save_plot(figure: Figure, name: str, quick: bool) -> None:
    """A quick run draws the figure, but does not replace the one in the docs."""
    figure.savefig(io.BytesIO() if quick else FOLDER / f"{name}.png", dpi=DPI)


def draw_cost_by_hit_time(axes: Axes, plan: SpotPlan, label: str, colour: str) -> None:
    """The curve ends in a dot: the run without a hit."""
    assert plan.cost_by_hit_time
    (hours, costs), outcomes = plan.cost_by_hit_time, plan.outcomes
    axes.plot(hours, costs, color=colour, label=f"{label}: {money(outcomes.expected_cost)}")
    if (without_hit := ~outcomes.was_hit).any():
        axes.plot(
            outcomes.hours[without_hit].mean(), outcomes.cost[without_hit].mean(), "o", color=colour
        )


def finish_costs(axes: Axes, baseline_cost: float) -> None:
    axes.axhline(baseline_cost, color=INK, linestyle="--", linewidth=1)
    axes.yaxis.set_major_formatter(money_ticks())
    axes.legend(frameon=False, fontsize=8)


def name_syncs(plan: SpotPlan) -> str:
    jobs = [str(sync.job) for sync in plan.cell.syncs]
    return f"Sync after {', '.join(jobs)}" if jobs else "No sync"
