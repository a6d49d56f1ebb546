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
                advice.primary,
                cell.transient,
                cell.bid,
                " ".join(map(str, cell.syncs)),
                cell.expected_cost,
                cell.p_within_budget,
                str(cell.p_within_budget >= advice.problem.sigma).lower(),
            )
            for cell in advice.grid
        )
