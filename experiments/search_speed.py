"""The search's speed: against a simple reference search, and on long programs."""

import time
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.search.baselines import choose_baseline
from cumulon.optimizer.search.curve_search import CurveSearch
from cumulon.optimizer.simulation.clusters import Clusters
from experiments._support.common import experiment
from tests.support.paper import PAPER_TERMS, multiply_chain
from tests.support.plain_search import PlainCell
from tests.support.processes import peak_resident_mib


def against_the_oracle(advice: cm.Advice, cells: int) -> dict[str, Any]:
    """The reference does only the paper's greedy search, and is given the job times and traces."""
    problem = advice.problem
    grid_search = CurveSearch(
        problem, Clusters(problem, choose_baseline(problem)), advice.budget
    ).run()
    paths = grid_search.paths(np.random.default_rng(problem.seed).spawn(2)[0])
    sample = np.random.default_rng(0).choice(len(grid_search.cells), cells, replace=False)
    seconds, cost_errors, disagreements, improved = 0.0, [], 0, 0
    for cell in (grid_search.cells[at] for at in sample):
        price = advice.profile.on_demand_price
        plain = PlainCell(grid_search.workload(cell.transient), paths, price, cell.bid)
        started = time.perf_counter()
        syncs, cost, chance = plain.search(advice.budget, problem.least_chance)
        seconds += time.perf_counter() - started
        search = grid_search.sync_search(cell.transient)
        (greedy,) = search.cells(search.greedy([grid_search.bids.index(cell.bid)]))
        cost_errors.append(abs(cost / greedy.expected_cost - 1))
        jobs = tuple(sync.job for sync in greedy.syncs)
        disagreements += (syncs, chance) != (jobs, greedy.p_within_budget)
        improved += cell.syncs != greedy.syncs
    seconds *= len(grid_search.cells) / cells
    return {
        "cells": len(grid_search.cells),
        "sampled_cells": cells,
        "fast_seconds": advice.search_seconds,
        "plain_seconds": seconds,
        "speedup": seconds / advice.search_seconds,
        "cells_with_other_greedy_syncs_or_risk": disagreements,
        "largest_relative_cost_difference": max(cost_errors),
        "cells_improved_on_greedy": improved,
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Time whole searches. The reference is timed on a sample of RSVD-1's cells, and scaled up."""
    terms: dict[str, Any] = PAPER_TERMS.copy()
    terms |= {"simulations": 200, "max_transient": 4} if quick else {}
    rsvd = cm.optimize(paper_rsvd_1(), **terms)
    figures: dict[str, Any] = {"kind": "measured"}
    for name, jobs in (("mm_50", 50), ("mm_1000", 1000))[: 1 if quick else 2]:
        # Read factor 1 makes the longest recoveries, and so the most work for the model.
        seconds = cm.optimize(multiply_chain(jobs, read_factor=1), **terms).search_seconds
        figures |= {f"{name}_seconds": seconds, f"{name}_over_rsvd": seconds / rsvd.search_seconds}
    figures["peak_resident_mib"] = peak_resident_mib()
    figures |= against_the_oracle(rsvd, 10 if quick else 200)
    return figures


if __name__ == "__main__":
    main()
