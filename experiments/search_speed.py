"""The fast search beside the plain oracle, on the paper's RSVD-1."""

import time
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.cli.demo import paper_rsvd_1
from cumulon.optimizer.deciding import build_workloads
from cumulon.optimizer.plain_search import PlainCell
from cumulon.optimizer.traces import time_edges
from experiments.common import experiment, hardware


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Time the whole search, and the oracle on a sample of its cells, and compare their answers."""
    advice = cm.optimize(
        paper_rsvd_1(),
        machine="c1.medium",
        market="ec2-2014",
        primary=3,
        simulations=500 if quick else 10_000,
        max_transient=6 if quick else 150,
    )
    problem = advice.problem
    cells = [cell for cell in advice.grid if cell.transient]
    _, workloads = build_workloads(problem, sorted({cell.transient for cell in cells}))
    search_rng, _ = np.random.default_rng(problem.seed).spawn(2)
    edges = time_edges(list(workloads.values()))
    paths = problem.market.sample(edges, problem.simulations, search_rng)

    sample = np.random.default_rng(0).choice(len(cells), 10 if quick else 200, replace=False)
    price = problem.machine.on_demand_price
    plain_seconds, cost_errors, disagreements = 0.0, [], 0
    for cell in (cells[at] for at in sample):
        plain = PlainCell(workloads[cell.transient], paths, price, cell.bid)
        started = time.perf_counter()
        syncs, cost, chance = plain.search(advice.budget, problem.sigma)
        plain_seconds += time.perf_counter() - started
        cost_errors.append(abs(cost / cell.expected_cost - 1))
        disagreements += (syncs, chance) != (cell.syncs, cell.p_within_budget)
    plain_seconds *= len(cells) / len(sample)
    return {
        "kind": "measured; the oracle's time is scaled up from the sample",
        "hardware": hardware(),
        "cells": len(cells),
        "sampled_cells": len(sample),
        "fast_seconds": advice.search_seconds,
        "plain_seconds": plain_seconds,
        "speedup": plain_seconds / advice.search_seconds,
        "cells_with_other_syncs_or_risk": disagreements,
        "largest_relative_cost_difference": max(cost_errors),
    }


if __name__ == "__main__":
    main()
