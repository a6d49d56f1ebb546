"""The paper's Figure 12: how the bid changes GNMF's hit times and costs."""

from typing import Any

from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.reports.charts.figures import BLUE, ORANGE, money
from experiments._support.common import experiment
from experiments._support.plotting import draw_cost_by_hit_time, finish_costs, panels, save_plot
from tests.support.paper import K, OneCluster, cell_summary, corpus_gnmf

TRANSIENT = 10
PUBLISHED_BASELINE_COST = 4.75
BIDS = (0.05, 0.12, 0.25)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Two iterations on 3 + 10 nodes, with the machine slowed to the paper's baseline."""
    program = corpus_gnmf(7510 * K, 640 * K, iterations=2)
    predicted = OneCluster(program, TRANSIENT, quick)
    slowdown = PUBLISHED_BASELINE_COST / predicted.baseline.cost
    cluster = OneCluster(program, TRANSIENT, quick, machines=(C1_MEDIUM.slowed(slowdown),))
    figures: dict[str, Any] = {
        "kind": "simulated",
        "jobs": len(program.template.jobs),
        "predicted_baseline": round(predicted.baseline.cost, 2),
        "predicted_best": cell_summary(predicted.best()),
        "fitted_slowdown": slowdown,
        "fitted_best": cell_summary(cluster.best()),
    }
    figure, row = panels(1, 3, sharex=True, sharey=True)
    for bid, axes in zip(BIDS, row, strict=True):
        plan = cluster.play(bid, cluster.best(bid).syncs)
        outcomes, p_hit = plan.outcomes, float(plan.outcomes.was_hit.mean())
        axes.scatter(outcomes.hit_hours, outcomes.cost, 4, ORANGE, alpha=0.08, linewidths=0)
        draw_cost_by_hit_time(axes, plan, "Expected", BLUE)
        finish_costs(axes, cluster.baseline.cost)
        axes.set(title=f"Bid {money(bid)}", xlabel="Hours to the hit")
        figures[f"fitted_at_{bid}"] = cell_summary(plan.cell) | {"p_hit": p_hit}
    row[0].set_ylabel("Total cost")
    save_plot(figure, "figure_12", quick)
    return figures


if __name__ == "__main__":
    main()
