"""The paper's Figure 1: RSVD-1's expected cost over bids and node counts."""

from typing import Any

from cumulon.reports.charts.heatmaps import cost_heatmap
from experiments._support.common import experiment
from experiments._support.plotting import save_plot
from tests.support.paper import advise, cell_summary, nearest_cell, rsvd_chain, summary


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan RSVD-1 at sigma 0.9 and 0.8, and price the paper's choice too."""
    figures: dict[str, Any] = {"kind": "simulated"}
    for panel, sigma in (("a", 0.9), ("b", 0.8)):
        advice = advise(rsvd_chain(), quick, sigma=sigma)
        save_plot(cost_heatmap(advice), f"figure_01{panel}", quick)
        figures[f"sigma {sigma}"] = summary(advice)
        figures.setdefault("the paper's choice", cell_summary(nearest_cell(advice, 77, 0.10)))
    return figures


if __name__ == "__main__":
    main()
