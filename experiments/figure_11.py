"""The paper's Figure 11: what RSVD-1 costs with 1 to 15 multiplies."""

from typing import Any

import numpy as np
from matplotlib.colors import LogNorm

import cumulon as cm
from cumulon.reports.charts.figures import INK, ORANGE, money_ticks
from experiments._support.common import experiment
from experiments._support.plotting import panels, save_plot
from tests.support.paper import advise, rsvd_chain


def advice_by_jobs(quick: bool) -> dict[int, cm.Advice]:
    return {jobs: advise(rsvd_chain(jobs), quick) for jobs in range(1, 4 if quick else 16)}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan each length, and plot the recommendation's costs beside the baseline."""
    advice = advice_by_jobs(quick)
    baselines = np.array([each.baseline.cost for each in advice.values()])
    costs = np.array([each.expected_cost for each in advice.values()])
    figure, (axes,) = panels(1, 1)
    edges, norm = np.linspace(0, 1.3 * baselines.max(), 120), LogNorm(1e-4, 1)
    for jobs, each in advice.items():
        shares = np.histogram(each.outcomes.cost, edges)[0] / len(each.outcomes.cost)
        mesh = axes.pcolormesh(
            [jobs - 0.3, jobs + 0.3], edges, shares[:, None], cmap="Blues", norm=norm
        )
    figure.colorbar(mesh, label="Share of runs")
    axes.plot(list(advice), baselines, "--", color=INK, label="Baseline")
    axes.plot(list(advice), costs, "o-", color=ORANGE, markersize=4, label="Expected")
    axes.set(xlabel="Multiplies", ylabel="Total cost", xticks=list(advice))
    axes.yaxis.set_major_formatter(money_ticks())
    axes.legend(frameon=False, loc="upper left")
    save_plot(figure, "figure_11", quick)
    return {
        "kind": "simulated",
        "baseline": baselines.round(2).tolist(),
        "dollars_saved": (baselines - costs).round(2).tolist(),
        "p_hit": [round(each.p_hit, 2) for each in advice.values()],
    }


if __name__ == "__main__":
    main()
