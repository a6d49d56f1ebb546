"""Cost and risk over the grid of bids and node counts."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.collections import QuadMesh
from matplotlib.colorbar import Colorbar
from matplotlib.colors import FuncNorm, Normalize, TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from cumulon.optimizer.search.plan_map import MapCell, plan_map
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.optimizer.search.sync_search import Cell
from cumulon.reports.charts.figures import STAR, add_legend, money, money_ticks, new_figure
from cumulon.reports.wording import axes_name, format_chance
from cumulon.tiles.grid import Floats

_HATCH = "///"
MAX_COLUMNS = 32


class _Point(NamedTuple):
    level: float
    """The bid or, where there is none, the primary nodes."""
    cell: Cell | MapCell
    is_feasible: bool


def _points(advice: Recommendation) -> list[_Point]:
    """The search's own cells if it tried a full grid, and else those of the report's map."""
    points = [
        _Point(cell.bid if advice.has_bidding else primary, cell, is_feasible)
        for primary, cell, is_feasible in advice.candidates()
        if primary == advice.grid_primary or not advice.has_bidding
    ]
    if len(points) == len({p.level for p in points}) * len({p.cell.transient for p in points}):
        return points
    mapped = [
        _Point(
            cell.bid or cell.primary,
            cell,
            cell.is_in_time
            and cell.p_within_budget >= advice.required_chance
            and advice.problem.primary in (None, cell.primary),
        )
        for cell in plan_map(advice)
    ]
    levels = {point.level for point in mapped} or {advice.grid_primary}
    return mapped + [p for p in points if not p.cell.transient and p.level in levels]


def cost_heatmap(advice: Recommendation) -> Figure:
    advice, baseline = advice.recommended, advice.baseline.cost
    costs = [point.cell.expected_cost for point in _points(advice)]
    # White is the baseline. Very costly plans run off the scale, so that savings stay visible.
    spread = max(baseline - min(costs), min(max(costs) - baseline, baseline / 2), baseline / 100)
    highest = baseline + spread
    lowest = baseline - spread
    # Most of the blue goes to the cheapest plans, among which the choice is made.
    shades = np.linspace(0, 1, 33)
    levels = np.append(lowest + spread * shades**2, highest)
    shades = np.append(shades / 2, 1)
    scale = partial(np.interp, xp=levels, fp=shades), partial(np.interp, xp=shades, fp=levels)
    norm = FuncNorm(scale, lowest, highest)
    figure, mesh = _heatmap(advice, f"Expected cost by {axes_name(advice)}", costs, norm)
    label = f"Expected total cost (white: the baseline, {money(baseline)})"
    extend = "max" if max(costs) > highest else "neither"
    bar = figure.colorbar(mesh, label=label, extend=extend)
    _even_scale(bar, money_ticks())
    bar.ax.set_ylim(min(*costs, 0.99 * baseline), min(max(*costs, 1.01 * baseline), highest))
    return figure


def risk_heatmap(advice: Recommendation) -> Figure:
    advice = advice.recommended
    risks = [1 - point.cell.p_within_budget for point in _points(advice)]
    allowed = float(np.clip(1 - advice.required_chance, 0.001, 0.99))
    norm = TwoSlopeNorm(allowed, 0, max(*risks, 1.01 * allowed))
    title = f"Chance of paying more than the budget of {money(advice.budget)}"
    figure, mesh = _heatmap(advice, title, risks, norm)
    label = f"Chance of an overrun (white: the limit, {format_chance(1 - advice.required_chance)})"
    _even_scale(figure.colorbar(mesh, label=label), ticker.PercentFormatter(1))
    return figure


def _heatmap(
    advice: Recommendation, title: str, values: list[float], norm: Normalize
) -> tuple[Figure, QuadMesh]:
    points = _points(advice)
    nodes, column = np.unique([point.cell.transient for point in points], return_inverse=True)
    levels, row = np.unique([point.level for point in points], return_inverse=True)
    colours = np.full((len(levels), len(nodes)), np.nan)
    too_risky = np.zeros(colours.shape, bool)
    colours[row, column] = values
    too_risky[row, column] = [not point.is_feasible for point in points]

    figure, axes = new_figure(title)
    # Levels are unevenly spaced, so each gets a row of equal height. So do columns, if few.
    has_few_columns = len(nodes) <= MAX_COLUMNS
    x = _borders(np.arange(len(nodes), dtype=float) if has_few_columns else nodes.astype(float))
    y = np.arange(len(levels) + 1) - 0.5
    mesh = axes.pcolormesh(x, y, colours, cmap="RdBu_r", norm=norm, rasterized=True)
    hatching: dict[str, Any] = {
        "hatch": _HATCH,
        "facecolor": "none",
        "edgecolor": (0, 0, 0, 0.45),
        "linewidth": 0,
    }
    for at, risky in enumerate(too_risky):
        turns = np.flatnonzero(np.diff(risky, prepend=False, append=False))
        for start, stop in turns.reshape(-1, 2):
            axes.add_patch(Rectangle((x[start], y[at]), x[stop] - x[start], 1, **hatching))
    rows, has_bids = range(0, len(levels), -(-len(levels) // 12)), advice.has_bidding
    axes.set_yticks(rows, [money(levels[at]) if has_bids else f"{levels[at]:g}" for at in rows])
    if has_few_columns:
        columns = range(0, len(nodes), -(-len(nodes) // 20))
        axes.set_xticks(columns, [str(nodes[at]) for at in columns])
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    beside = f", beside {advice.grid_primary} on-demand" if has_bids else ""
    if not advice.grid_primary:
        beside = f" of {advice.transient_profile.name} (0 is the baseline)"
    axes.set(
        xlabel=f"Spot nodes{beside}",
        ylabel="Bid, per node and hour" if has_bids else "On-demand nodes",
    )

    name = "no spot nodes"
    if advice.spot:
        terms = f"at a bid of {money(advice.bid)}" if advice.bid else f"beside {advice.primary:,}"
        terms = terms if advice.bid or advice.primary else advice.machine
        name = f"{advice.transient:,} {terms}, {money(advice.expected_cost)}"
    across = nodes.searchsorted(advice.transient) if has_few_columns else advice.transient
    level = (advice.bid or 0) if has_bids else advice.primary
    place = across, min(int(levels.searchsorted(level)), len(levels) - 1)
    star = axes.plot(*place, **STAR, label=f"Recommended: {name}")
    label = f"Ruled out: under {format_chance(advice.required_chance)} within budget"
    if advice.problem.deadline_hours or advice.problem.time_limit_hours:
        label += ", or late"
    if advice.problem.primary and not has_bids:
        label += ", or other on-demand nodes"
    add_legend(figure, [*star, Patch(label=label, **hatching)])
    return figure, mesh


def _even_scale(bar: Colorbar, labels: ticker.Formatter) -> None:
    bar.ax.set_yscale("linear")
    bar.ax.yaxis.set_major_formatter(labels)


def _borders(centres: Floats) -> Floats:
    return np.concatenate(
        [[centres[0] - 0.5], (centres[1:] + centres[:-1]) / 2, [centres[-1] + 0.5]]
    )
