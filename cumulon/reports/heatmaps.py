"""Cost and risk over the grid of bids and node counts."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.collections import QuadMesh
from matplotlib.colorbar import Colorbar
from matplotlib.colors import FuncNorm, Normalize, TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from cumulon.optimizer.markets.paths import Floats
from cumulon.optimizer.recommendation import Recommendation
from cumulon.reports.figures import (
    STAR,
    add_legend,
    money,
    money_ticks,
    new_figure,
)
from cumulon.reports.wording import format_chance

_HATCH = "///"


def cost_heatmap(advice: Recommendation) -> Figure:
    baseline = advice.baseline.cost
    costs = [cell.expected_cost for cell in advice.grid]
    # White is the baseline. Very dear plans run off the scale, so that savings stay visible.
    spread = max(baseline - min(costs), min(max(costs) - baseline, baseline / 2), baseline / 100)
    highest = baseline + spread
    lowest = baseline - spread
    # Most of the blue goes to the cheapest plans, among which the choice is made.
    shades = np.linspace(0, 1, 33)
    levels = np.append(lowest + spread * shades**2, highest)
    shades = np.append(shades / 2, 1)
    scale = partial(np.interp, xp=levels, fp=shades), partial(np.interp, xp=shades, fp=levels)
    norm = FuncNorm(scale, lowest, highest)
    figure, mesh = _heatmap(advice, "Expected cost by bid and number of spot nodes", costs, norm)
    label = f"Expected total cost (white: the baseline, {money(baseline)})"
    extend = "max" if max(costs) > highest else "neither"
    bar = figure.colorbar(mesh, label=label, extend=extend)
    _even_scale(bar, money_ticks())
    bar.ax.set_ylim(min(*costs, 0.99 * baseline), min(max(*costs, 1.01 * baseline), highest))
    return figure


def risk_heatmap(advice: Recommendation) -> Figure:
    risks = [1 - cell.p_within_budget for cell in advice.grid]
    allowed = float(np.clip(1 - advice.problem.sigma, 0.001, 0.99))
    norm = TwoSlopeNorm(allowed, 0, max(*risks, 1.01 * allowed))
    title = f"Chance of paying more than the budget of {money(advice.budget)}"
    figure, mesh = _heatmap(advice, title, risks, norm)
    label = f"Chance of an overrun (white: the limit, {format_chance(1 - advice.problem.sigma)})"
    _even_scale(figure.colorbar(mesh, label=label), ticker.PercentFormatter(1))
    return figure


def _heatmap(
    advice: Recommendation, title: str, values: list[float], norm: Normalize
) -> tuple[Figure, QuadMesh]:
    nodes, column = np.unique([cell.transient for cell in advice.grid], return_inverse=True)
    bids, row = np.unique([cell.bid for cell in advice.grid], return_inverse=True)
    colours = np.empty((len(bids), len(nodes)))
    colours[row, column] = values
    too_risky = np.zeros(colours.shape, bool)
    too_risky[row, column] = [not cell.is_feasible(advice.problem.sigma) for cell in advice.grid]

    figure, axes = new_figure(title)
    # One row for each bid that was tried, since their steps are not even.
    x, y = _borders(nodes.astype(float)), np.arange(len(bids) + 1) - 0.5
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
    rows = range(0, len(bids), -(-len(bids) // 12))
    axes.set_yticks(rows, [money(bids[at]) for at in rows])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(
        xlabel=f"Spot nodes, beside {advice.grid_primary} on-demand",
        ylabel="Bid, per node and hour",
    )

    name = "no spot nodes"
    if advice.bid is not None:
        name = (
            f"{advice.transient:,} at a bid of {money(advice.bid)}, {money(advice.expected_cost)}"
        )
    place = advice.transient, np.searchsorted(bids, advice.bid or 0)
    star = axes.plot(*place, **STAR, label=f"Recommended: {name}")
    label = f"Infeasible: under {format_chance(advice.problem.sigma)} within budget"
    label += ", or late" * bool(advice.problem.deadline_hours)
    add_legend(figure, [*star, Patch(label=label, **hatching)])
    return figure, mesh


def _even_scale(bar: Colorbar, labels: ticker.Formatter) -> None:
    bar.ax.set_yscale("linear")
    bar.ax.yaxis.set_major_formatter(labels)


def _borders(centres: Floats) -> Floats:
    return np.concatenate(
        [[centres[0] - 0.5], (centres[1:] + centres[:-1]) / 2, [centres[-1] + 0.5]]
    )
