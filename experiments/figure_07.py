"""The paper's Figure 7: syncs before two price peaks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulon.optimizer.markets.market import PricePaths
from cumulon.optimizer.model.recovery import make_timetable
from cumulon.reports.charts.figures import BLUE, INK, ORANGE
from cumulon.tiles.grid import Floats
from experiments._support.common import experiment
from experiments._support.plotting import (
    draw_cost_by_hit_time,
    finish_costs,
    name_syncs,
    panels,
    save_plot,
)
from tests.support.paper import OneCluster, cell_summary, multiply_chain

BID, TRANSIENT = 0.20, 10
PEAK_SHARES = (0.32, 0.80)
"""In a run without a hit. The paper gives no times; its syncs follow jobs 15 and 39 of 50."""


@dataclass(frozen=True)
class TwoPeaks:
    peak_hours: tuple[float, ...]
    description = "A flat price, with two brief peaks that each come with probability 0.5."
    start_price = 0.02

    def sample(self, edges_hours: Floats, count: int, rng: np.random.Generator) -> PricePaths:
        mean = np.full((len(edges_hours) - 1, count), self.start_price)
        peak = mean.copy()
        for interval in edges_hours.searchsorted(self.peak_hours, "right") - 1:
            peak[interval, rng.random(count) < 0.5] = 10.0
        return PricePaths(edges_hours, mean, peak)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """MM_1^50 on 3 + 10 nodes, with no limit on the risk."""
    program = multiply_chain(50, read_factor=1)
    calm_hours = OneCluster(program, TRANSIENT, quick=True).workload.unsynced_hours
    market = TwoPeaks(tuple(share * calm_hours for share in PEAK_SHARES))
    cluster = OneCluster(program, TRANSIENT, quick, market=market, sigma=0, thorough=True)
    best, workload = cluster.best(BID), cluster.workload

    figure, (chance, costs) = panels(2, 1, sharex=True)
    hours = np.linspace(0, 1.05 * calm_hours, 500)
    chance.plot(hours, cluster.chance_of_hit(BID)(hours), color=BLUE)
    chance.set(title="Chance of a hit so far", ylim=(0, 1))
    for syncs, colour in (((), INK), (best.syncs[-1:], ORANGE), (best.syncs, BLUE)):
        plan = cluster.play(BID, syncs)
        draw_cost_by_hit_time(costs, plan, name_syncs(plan), colour)
    finish_costs(costs, cluster.baseline.cost)
    costs.set(title="Total cost", xlabel="Hours to the hit")
    save_plot(figure, "figure_07", quick)

    starts = make_timetable(workload, workload.synced([best.syncs])).starts[:, 0]
    return {
        "kind": "simulated",
        "best": cell_summary(best),
        "without_a_sync": round(cluster.play(BID, ()).cell.expected_cost, 2),
        "jobs_under_way_at_the_peaks": starts.searchsorted(market.peak_hours).tolist(),
    }


if __name__ == "__main__":
    main()
