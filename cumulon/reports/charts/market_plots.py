"""A market's history, and how long its nodes lasted."""

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cumulon.optimizer.markets.histories.evidence import History, MarketData
from cumulon.optimizer.markets.recording import Recording
from cumulon.optimizer.markets.summary import survival_curves
from cumulon.reports.charts.figures import BLUE, INK, ORANGE, escape_dollars, money_ticks

LOG_SCALE_RATIO = 5


def market_figure(evidence: MarketData, name: str) -> Figure:
    is_history = isinstance(evidence, History)
    figure = Figure(figsize=(8, 6.4 if is_history else 3.8), layout="constrained")
    panels = figure.subplots(1 + is_history, squeeze=False)[:, 0]
    panels[0].set_title(escape_dollars(name), loc="left")
    if isinstance(evidence, History):
        _history(panels[0], evidence)
    _survival(panels[-1], evidence)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _history(axes: Axes, history: History) -> None:
    recording = Recording(history)
    times = np.append(recording.hours, recording.end_hours)
    if history.start:
        times = times / 24 + dates.date2num(history.start)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator())  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.set(xlabel="UTC" if history.start else "Hours", xlim=(times[0], times[-1]))
    if recording.has_capacity:
        nodes = recording.shares * recording.most_nodes
        axes.stairs(nodes, times, fill=True, color=BLUE, linewidth=0)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.set_ylabel("Nodes available")
        return
    axes.stairs(recording.prices, times, baseline=None, color=BLUE, linewidth=0.8)
    if recording.prices.max() > LOG_SCALE_RATIO * recording.prices.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * recording.prices.max())
    axes.yaxis.set_major_formatter(money_ticks())
    axes.set_ylabel("Price, per node and hour")


def _survival(axes: Axes, evidence: MarketData) -> None:
    curves = survival_curves(evidence)
    for (name, (ages, shares)), colour in zip(curves.items(), (BLUE, ORANGE, INK), strict=False):
        axes.step(ages, shares, where="post", color=colour, label=escape_dollars(name))
    if isinstance(evidence, History):
        axes.set_xscale("symlog", linthresh=0.1)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    if curves:
        axes.legend(frameon=False)
    axes.set(
        xlabel="Hours since it became available",
        ylabel="Still running",
        xlim=(0, None),
        ylim=(0, 1.03),
    )
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
