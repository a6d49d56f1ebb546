"""The paper's Figure 13: RSVD-1's plans under hourly billing."""

from typing import Any

from cumulon.reports.charts.heatmaps import cost_heatmap
from experiments._support.common import experiment
from experiments._support.plotting import save_plot
from tests.support.paper import advise, cell_summary, nearest_cell, rsvd_chain, summary


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan RSVD-1 by the hour, with the interrupted one free, and price the paper's choice too."""
    advice = advise(rsvd_chain(), quick, billing="hourly")
    save_plot(cost_heatmap(advice), "figure_13", quick)
    return {
        "kind": "simulated",
        "hourly": summary(advice),
        "the paper's choice": cell_summary(nearest_cell(advice, 60, 0.15)),
    }


if __name__ == "__main__":
    main()
