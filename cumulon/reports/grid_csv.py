"""Every candidate of the search, as CSV."""

import csv

from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.tiles.io.files import PathLike, replacing

COLUMNS = ("primary", "transient", "bid", "syncs", "expected_cost", "p_within_budget", "feasible")


def write_grid(advice: Recommendation, path: PathLike) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        writer.writerows(
            (
                primary if primary or cell.transient else advice.baseline.primary,
                cell.transient,
                cell.stated_bid,
                " ".join(f"{job}/{every}" if every > 1 else str(job) for job, every in cell.syncs),
                cell.expected_cost,
                cell.p_within_budget,
                str(is_feasible).lower(),
            )
            for primary, cell, is_feasible in advice.candidates()
        )
