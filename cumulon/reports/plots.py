"""The report's figures. They never touch pyplot, so they need no display and share no state."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colorbar import Colorbar
from matplotlib.colors import FuncNorm, Normalize, TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from cumulon.optimizer.markets.paths import Floats
from cumulon.optimizer.recommendation import Recommendation
from cumulon.optimizer.recovery import make_timetable
from cumulon.reports.wording import format_chance
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.files import PathLike, replacing
from cumulon.tiles.units import format_count, format_dollars

DPI = 130
_BLUE, _ORANGE, _INK = "#2166ac", "#e08214", "#222222"
_HATCH = "///"


def save_figure(figure: Figure, path: PathLike) -> None:
    with replacing(path) as draft:
        kind = draft.suffix.lower().lstrip(".") or "png"
        if kind not in figure.canvas.get_supported_filetypes():
            raise BadValueError(f"cannot draw {path}: use .png, .svg or .pdf")
        figure.savefig(draft, format=kind, dpi=DPI)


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
    label = f"Expected total cost (white: the baseline, {_money(baseline)})"
    extend = "max" if max(costs) > highest else "neither"
    bar = figure.colorbar(mesh, label=label, extend=extend)
    _even_scale(bar, _money_ticks())
    bar.ax.set_ylim(min(*costs, 0.99 * baseline), min(max(*costs, 1.01 * baseline), highest))
    return figure


def risk_heatmap(advice: Recommendation) -> Figure:
    risks = [1 - cell.p_within_budget for cell in advice.grid]
    allowed = float(np.clip(1 - advice.problem.sigma, 0.001, 0.99))
    norm = TwoSlopeNorm(allowed, 0, max(*risks, 1.01 * allowed))
    title = f"Chance of paying more than the budget of {_money(advice.budget)}"
    figure, mesh = _heatmap(advice, title, risks, norm)
    label = f"Chance of an overrun (white: the limit, {format_chance(1 - advice.problem.sigma)})"
    _even_scale(figure.colorbar(mesh, label=label), ticker.PercentFormatter(1))
    return figure


def cost_distribution(advice: Recommendation) -> Figure:
    outcomes = advice.examined.outcomes
    figure, axes = _figure(f"What one run may cost: {_examined(advice)}")
    groups = [outcomes.cost[~outcomes.was_hit], outcomes.cost[outcomes.was_hit]]
    low = min(outcomes.cost.min(), advice.baseline.cost)
    high = max(outcomes.cost.max(), advice.budget)
    axes.hist(
        groups,
        bins=np.linspace(0.98 * low, 1.02 * high, 80).tolist(),
        weights=[np.full(len(group), 1 / len(outcomes.cost)) for group in groups],
        stacked=True,
        color=[_BLUE, _ORANGE],
        label=["No hit", "Spot nodes lost"],
    )
    for cost, name, style in _cost_marks(advice):
        axes.axvline(cost, color=_INK, linestyle=style, linewidth=1, label=name)
    axes.set(xlabel="Total cost", ylabel="Share of simulated runs")
    axes.xaxis.set_major_formatter(_money_ticks())
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    _legend(figure)
    return figure


def cost_by_hit_time(advice: Recommendation) -> Figure:
    cell, workload, outcomes, _, (hit_hours, hit_costs) = advice.examined
    figure, axes = _figure(f"Cost against the time of the hit: {_examined(advice)}")
    synced = np.isin(workload.job_numbers, cell.syncs)
    timetable = make_timetable(workload, workload.synced([cell.syncs]))
    finish = float(timetable.finish[0])
    unit, scale = ("Hours", 1) if finish >= 2 else ("Minutes", 60)

    starts = timetable.starts[:, 0] + workload.full_hours
    spans = [*zip(starts[synced], (starts + workload.sync_hours)[synced], strict=True)]
    for number, (start, end) in enumerate([*spans, (timetable.closing_sync_start[0], finish)]):
        axes.axvspan(scale * start, scale * end, color="0.88", label=None if number else "Sync")
    was_hit = outcomes.was_hit
    if was_hit.any():
        times, costs = scale * outcomes.hit_hours[was_hit], outcomes.cost[was_hit]
        alpha = float(np.clip(1000 / len(costs), 0.25, 0.9))
        axes.scatter(times, costs, 7, _ORANGE, alpha=alpha, linewidths=0, label="A simulated run")
    axes.plot(
        scale * hit_hours, hit_costs, color="#8c4a00", label="A hit, at the mean price so far"
    )
    if not was_hit.all():
        mean = outcomes.cost[~was_hit].mean()
        axes.plot(scale * finish, mean, "o", color=_BLUE, label=f"No hit: {_money(mean)}")
    for cost, name, style in _cost_marks(advice)[1:]:
        axes.axhline(cost, color=_INK, linestyle=style, linewidth=1, label=name)
    axes.set(xlabel=f"{unit} from the start to the hit", ylabel="Total cost")
    axes.set(xlim=(0, 1.03 * scale * finish), ylim=(0, None))
    axes.yaxis.set_major_formatter(_money_ticks())
    _legend(figure)
    return figure


def _heatmap(
    advice: Recommendation, title: str, values: list[float], norm: Normalize
) -> tuple[Figure, QuadMesh]:
    nodes, column = np.unique([cell.transient for cell in advice.grid], return_inverse=True)
    bids, row = np.unique([cell.bid for cell in advice.grid], return_inverse=True)
    colours = np.empty((len(bids), len(nodes)))
    colours[row, column] = values
    too_risky = np.zeros(colours.shape, bool)
    too_risky[row, column] = [cell.p_within_budget < advice.problem.sigma for cell in advice.grid]

    figure, axes = _figure(title)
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
    axes.set_yticks(rows, [_money(bids[at]) for at in rows])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(
        xlabel=f"Spot nodes, beside {advice.primary} on-demand", ylabel="Bid, per node and hour"
    )

    name = (
        f"{_examined(advice)}, {_money(advice.expected_cost)}" if advice.spot else "no spot nodes"
    )
    star = axes.plot(
        advice.transient,
        np.searchsorted(bids, advice.bid or 0),
        "*",
        markersize=17,
        markerfacecolor="gold",
        markeredgecolor=_INK,
        clip_on=False,
        zorder=5,
        label=f"Recommended: {name}",
    )
    label = f"Infeasible: under {format_chance(advice.problem.sigma)} within budget"
    _legend(figure, [*star, Patch(label=label, **hatching)])
    return figure, mesh


def _even_scale(bar: Colorbar, labels: ticker.Formatter) -> None:
    bar.ax.set_yscale("linear")
    bar.ax.yaxis.set_major_formatter(labels)


def _borders(centres: Floats) -> Floats:
    return np.concatenate(
        [[centres[0] - 0.5], (centres[1:] + centres[:-1]) / 2, [centres[-1] + 0.5]]
    )


def _figure(title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _legend(figure: Figure, handles: list[Artist] | None = None) -> None:
    handles = handles or figure.axes[0].get_legend_handles_labels()[0]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)


def _examined(advice: Recommendation) -> str:
    cell = advice.examined.cell
    plan = f"{format_count(cell.transient, 'spot node')} at a bid of {_money(cell.bid)}"
    return plan if advice.spot else f"{plan} (rejected)"


def _cost_marks(advice: Recommendation) -> list[tuple[float, str, str]]:
    marks = (
        (float(advice.examined.outcomes.cost.mean()), "Expected", "-"),
        (advice.baseline.cost, "Baseline", "--"),
        (advice.budget, "Budget", ":"),
    )
    return [(cost, f"{name}: {_money(cost)}", style) for cost, name, style in marks]


def _money(amount: float) -> str:
    # Two bare dollar signs in one label would be typeset as mathematics.
    return "\\" + format_dollars(amount)


def _money_ticks() -> ticker.Formatter:
    return ticker.FuncFormatter(lambda amount, _: _money(amount))
