"""The paper's Figure 6: hit times, and what a sync is worth at read factors 1 and 5."""

from typing import Any

import numpy as np

from cumulon.optimizer.model.syncs import Sync
from cumulon.reports.charts.figures import BLUE, INK, ORANGE
from experiments._support.common import experiment
from experiments._support.plotting import (
    draw_cost_by_hit_time,
    finish_costs,
    name_syncs,
    panels,
    save_plot,
)
from experiments.rsvd_saving import with_network
from tests.support.paper import OneCluster, cell_summary, multiply_chain

BID, TRANSIENT = 0.20, 10
STRATEGIES = {(): INK, (Sync(1),): ORANGE, (Sync(3),): BLUE}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """MM^5 on 3 + 10 nodes at a bid of $0.20, with no limit on the risk."""
    figure, (density, total, *costs) = panels(2, 2, sharex=True)
    figures: dict[str, Any] = {"kind": "simulated"}
    for read_factor, axes in zip((1, 5), costs, strict=True):
        program = multiply_chain(5, read_factor=read_factor)
        cluster = OneCluster(program, TRANSIENT, quick, sigma=0)
        for syncs, colour in STRATEGIES.items():
            plan = cluster.play(BID, syncs)
            draw_cost_by_hit_time(axes, plan, name_syncs(plan), colour)
        finish_costs(axes, cluster.baseline.cost)
        axes.set(title=f"Total cost, read factor {read_factor}", xlabel="Hours to the hit")
        figures[f"read_factor_{read_factor}"] = cell_summary(cluster.best(BID)) | {
            "baseline": round(cluster.baseline.cost, 2),
            "without_a_sync": round(cluster.play(BID, ()).cell.expected_cost, 2),
        }
        if read_factor == 1:
            hours = np.linspace(0, cluster.workload.unsynced_hours, 60)
            chance = cluster.chance_of_hit(BID)
        slow = OneCluster(program, TRANSIENT, quick, sigma=0, machines=(with_network(0.25),))
        figures[f"read_factor_{read_factor}_quarter_network"] = cell_summary(slow.best(BID))
    density.stairs(np.diff(chance(hours)) / np.diff(hours), hours, color=BLUE)
    density.set(title="Hit time: density, per hour")
    total.plot(hours, chance(hours), color=BLUE)
    total.set(title="Chance of a hit so far", ylim=(0, 1))
    save_plot(figure, "figure_06", quick)
    return figures | {"p_hit_within_2_hours": float(chance(2))}


if __name__ == "__main__":
    main()
