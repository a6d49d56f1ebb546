"""The paper's Figure 10: predicted and actual total time, against the time of the hit."""

from typing import Any

from cumulon.reports.charts.figures import BLUE, ORANGE
from experiments._support.common import experiment
from experiments._support.paced import Case, multiplies, paced_hits
from experiments._support.plotting import panels, save_plot
from experiments._support.timed_hits import HITS

MM_5_5 = Case(lambda: multiplies(480, 5, (5, 5, 5)), (3,), 96, 64, 1200)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """MM_5^5 with a sync after job 3, on 2 + 6 paced nodes, of which the 6 are killed."""
    case = MM_5_5._replace(program=lambda: multiplies(192, 4)) if quick else MM_5_5
    figures = paced_hits(case, 1 if quick else HITS)
    figure, (axes,) = panels(1, 1)
    hits = figures["hit_seconds"]
    axes.plot(hits, figures["predicted_seconds"], "-", color=BLUE, label="Predicted")
    axes.plot(hits, figures["actual_seconds"], "o", color=ORANGE, label="Actual, on paced nodes")
    axes.set(xlabel="Seconds to the hit", ylabel="Total seconds", xlim=(0, None), ylim=(0, None))
    axes.legend(frameon=False)
    save_plot(figure, "figure_10", quick)
    return {"kind": "paced"} | figures


if __name__ == "__main__":
    main()
