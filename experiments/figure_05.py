"""The paper's Figure 5: how much of an operand a recovery needs."""

from typing import Any

import numpy as np
from matplotlib import ticker

import cumulon as cm
from cumulon.optimizer.model.recovery import uncovered
from cumulon.plans.physical.lineage import lineage
from cumulon.reports.charts.figures import BLUE, INK, ORANGE
from cumulon.tiles.grid import Tiling, even_cuts
from experiments._support.common import experiment
from experiments._support.plotting import panels, save_plot

TILES = 15
PUBLISHED = {0.1: 0.8, 0.3: 1.0}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Lose random tiles of a product of 15 x 15 tiles, and count those of A that recovery needs."""
    A, B = cm.placeholder((TILES, TILES), name="A"), cm.placeholder((TILES, TILES), name="B")
    (job,) = cm.Program(C=A @ B).template.jobs
    tiling, rng = Tiling({TILES: even_cuts(TILES, TILES)}), np.random.default_rng(0)
    masks = [rng.random((1, TILES, TILES)) < share for share in rng.random(300) ** 2]
    lost = np.array([mask.mean() for mask in masks])
    needed = np.array([lineage(job, tiling, mask)[0].mean() for mask in masks])

    figure, (axes,) = panels(1, 1)
    shares = np.linspace(0, 1, 200)
    axes.scatter(lost, needed, 8, ORANGE, label="Lineage of random losses")
    axes.plot(shares, 1 - uncovered(shares, TILES), color=BLUE, label="The model")
    axes.plot(list(PUBLISHED), list(PUBLISHED.values()), "x", color=INK, label="The paper")
    axes.set(xlabel="Tiles of C = A B that are missing", ylabel="Tiles of A needed")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(frameon=False)
    save_plot(figure, "figure_05", quick)
    figures = {f"needed_at_{s}": float(1 - uncovered(np.array(s), TILES)) for s in PUBLISHED}
    error = float(abs(1 - uncovered(lost, TILES) - needed).mean())
    return {"kind": "simulated", **figures, "mean_distance_from_lineage": error}


if __name__ == "__main__":
    main()
