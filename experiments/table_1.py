"""The paper's Table 1: the plans for RSVD-1 with 1 to 15 multiplies."""

from typing import Any

from cumulon.reports.charts.figures import BLUE, INK, add_legend, money_ticks
from experiments._support.common import experiment
from experiments._support.plotting import panels, save_plot
from experiments.figure_11 import advice_by_jobs

PUBLISHED_BID_CENTS = (30, 21, 6, 18, 16, 13, 13, 10, 11, 10, 9, 9, 10, 10, 9)
PUBLISHED_NODES = (39, 58, 72, 81, 97, 81, 81, 90, 80, 84, 88, 90, 75, 75, 81)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan each length, and plot the bids and node counts beside the published ones."""
    advice = advice_by_jobs(quick)
    figures = {
        key: [getattr(each, key) for each in advice.values()]
        for key in ("bid", "transient", "syncs")
    }
    figure, (bids, nodes) = panels(1, 2)
    published = [cents / 100 for cents in PUBLISHED_BID_CENTS], PUBLISHED_NODES
    for axes, key, theirs in zip((bids, nodes), ("bid", "transient"), published, strict=True):
        axes.plot(list(advice), figures[key], "o-", color=BLUE, label="cumulon")
        axes.plot(range(1, 16), theirs, "x:", color=INK, label="The paper")
        axes.set(xlabel="Multiplies", ylim=(0, None), xticks=range(1, 16, 2))
    bids.set_title("Bid")
    bids.yaxis.set_major_formatter(money_ticks())
    nodes.set_title("Spot nodes")
    add_legend(figure)
    save_plot(figure, "table_1", quick)
    return {"kind": "simulated"} | figures


if __name__ == "__main__":
    main()
