"""The paper's Figure 14: the recommended plan against the "tricky" strategy."""

from typing import Any

import numpy as np
from matplotlib import ticker

from cumulon.reports.charts.figures import BLUE, INK, ORANGE, money, money_ticks
from experiments._support.common import experiment
from experiments._support.plotting import panels, save_plot
from experiments._support.tricky import draw_prices, tricky_costs
from tests.support.paper import OneCluster, advise, rsvd_chain, summary

TRANSIENT = 60
START_MINUTES = {0: ORANGE, 10: "#b2182b", 30: "#762a83"}
"""The time from a bid until its nodes can work. The paper gives none."""


@experiment
def main(quick: bool) -> dict[str, Any]:
    """RSVD-1 under hourly billing. The tricky user always asks for 60 nodes."""
    advice = advise(rsvd_chain(), quick, billing="hourly")
    workload, machine = OneCluster(rsvd_chain(), TRANSIENT, quick=True).workload, advice.profile
    rng, count = np.random.default_rng(0), advice.problem.simulations
    prices = draw_prices(advice.problem.market, 2 * advice.baseline.hours, count, rng)
    # New nodes have empty stores, and must be sent A again.
    input_bytes = advice.problem.template.matrices[0].nbytes
    feeding_hours = input_bytes / (workload.size.primary * machine.egress_bytes_per_second) / 3600
    figures: dict[str, Any] = {"kind": "simulated", "cumulon": summary(advice)}
    figures["feeding_minutes"] = 60 * feeding_hours
    curves = {"cumulon": (advice.outcomes.cost, BLUE)}
    for minutes, colour in START_MINUTES.items():
        costs = tricky_costs(
            workload, machine.on_demand_price, prices, feeding_hours + minutes / 60
        )
        curves[f"Tricky, nodes start in {minutes} min"] = costs, colour
        figures[f"tricky_{minutes}_minutes"] = {
            "expected_cost": round(float(costs.mean()), 2),
            "deviation": round(float(costs.std()), 2),
            "p_within_budget": float(np.mean(costs <= advice.budget)),
        }
    figure, (axes,) = panels(1, 1)
    for label, (costs, colour) in curves.items():
        axes.ecdf(costs, color=colour, label=f"{label}: {money(costs.mean())}")
    axes.axvline(advice.baseline.cost, color=INK, linestyle="--", linewidth=1, label="Baseline")
    axes.set(xlabel="Total cost", ylabel="Runs that cost no more", xlim=(0, 10))
    axes.xaxis.set_major_formatter(money_ticks())
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(frameon=False, fontsize=8, loc="lower right")
    save_plot(figure, "figure_14", quick)
    return figures | {"cumulon_deviation": float(advice.outcomes.cost.std())}


if __name__ == "__main__":
    main()
