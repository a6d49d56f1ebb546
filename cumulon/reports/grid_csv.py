"""Every candidate of the search, as CSV."""

import csv

from cumulon.optimizer.recommendation import Recommendation
from cumulon.tiles.files import PathLike, replacing

COLUMNS = ("primary", "transient", "bid", "syncs", "expected_cost", "p_within_budget", "feasible")


def write_grid(advice: Recommendation, path: PathLike) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        writer.writerows(
            (
                primary,
                cell.transient,
                cell.bid,
                " ".join(str(job) + f"/{every}" * (every > 1) for job, every in cell.syncs),
                cell.expected_cost,
                cell.p_within_budget,
                str(cell.is_feasible(advice.problem.sigma)).lower(),
            )
            for primary, cells in ({advice.grid_primary: advice.grid} | advice.rival_grids).items()
            for cell in cells
        )
