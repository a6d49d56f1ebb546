"""What one plan may cost, as a picture for a notebook, which may not run a page's scripts."""

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.reports.charts.figures import (
    BLUE,
    INK,
    ORANGE,
    add_legend,
    escape_dollars,
    money_ticks,
    new_figure,
)
from cumulon.reports.wording import dollars_of


def cost_distribution(advice: Recommendation) -> Figure:
    outcomes, dollars = advice.outcomes, dollars_of(advice)
    figure, axes = new_figure("What one run may cost")
    groups = [outcomes.cost[~outcomes.was_hit], outcomes.cost[outcomes.was_hit]]
    low = min(outcomes.cost.min(), advice.baseline.cost)
    high = max(outcomes.cost.max(), advice.budget)
    axes.hist(
        groups,
        bins=np.linspace(0.98 * low, 1.02 * high, 80).tolist(),
        weights=[np.full(len(group), 1 / len(outcomes.cost)) for group in groups],
        stacked=True,
        color=[BLUE, ORANGE],
        label=["No hit", "Spot nodes lost"],
    )
    for cost, name, style in (
        (advice.expected_cost, "Expected", "-"),
        (advice.baseline.cost, "Baseline", "--"),
        (advice.budget, "Budget", ":"),
    ):
        label = escape_dollars(f"{name}: {dollars(cost)}")
        axes.axvline(cost, color=INK, linestyle=style, linewidth=1, label=label)
    axes.set(xlabel="Total cost", ylabel="Share of simulated runs")
    axes.xaxis.set_major_formatter(money_ticks())
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    add_legend(figure)
    return figure
