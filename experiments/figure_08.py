"""The paper's Figure 8: the plans for MM_1^50."""

from dataclasses import replace
from typing import Any

from cumulon.optimizer.catalog.presets import C1_MEDIUM
from cumulon.reports.charts.heatmaps import cost_heatmap, risk_heatmap
from experiments._support.common import experiment
from experiments._support.plotting import save_plot
from tests.support.paper import (
    OneCluster,
    advise,
    cell_summary,
    multiply_chain,
    nearest_cell,
    summary,
)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan fifty multiplies at read factor 1 in full, and price the paper's choice too."""
    program = multiply_chain(50, read_factor=1)
    advice = advise(program, quick, max_transient=60, thorough=not quick)
    save_plot(cost_heatmap(advice), "figure_08a", quick)
    save_plot(risk_heatmap(advice), "figure_08b", quick)
    own = advise(multiply_chain(50), quick)
    roomy = replace(C1_MEDIUM, memory_bytes=100e9)
    theirs = OneCluster(multiply_chain(50, split=(6, 1, 6)), 1, quick=True, machines=(roomy,))
    return {
        "baseline_with_the_papers_split_and_no_memory_bound": round(theirs.baseline.cost, 2),
        "kind": "simulated",
        "read_factor_1": summary(advice),
        "cheapest_at_any_risk": cell_summary(min(advice.grid, key=lambda c: c.expected_cost)),
        "the paper's choice": cell_summary(nearest_cell(advice, 13, 0.37)),
        "own_splits": summary(own) | {"baseline_hours": round(own.baseline.hours, 1)},
    }


if __name__ == "__main__":
    main()
