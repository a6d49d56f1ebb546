"""The search's speed: against a multiply and a simple reference search, and on long programs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import cumulon as cm
from cumulon.cli.commands.demo import paper_rsvd_1
from cumulon.optimizer.search.curve_search import CurveSearch
from cumulon.optimizer.search.machines.survey import survey
from cumulon.optimizer.simulation.clusters import Clusters
from experiments._support.common import experiment
from tests.support.paper import PAPER_TERMS, multiply_chain
from tests.support.plain_search import PlainCell
from tests.support.processes import peak_resident_mib

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def multiply_seconds(size: int) -> float:
    matrix = np.random.default_rng(0).random((size, size))
    started = time.perf_counter()
    matrix @ matrix
    return time.perf_counter() - started


def example_commands(folder: Path, quick: bool) -> dict[str, list[str]]:
    """The arguments of `cumulon plan` for five examples, with inputs made in `folder`."""
    rng = np.random.default_rng(0)
    pairs = np.unique(rng.integers(5000, size=(50_000, 2)), axis=0)
    np.save(folder / "vectors.npy", rng.random((20_000, 64)))
    np.savetxt(folder / "links.txt", pairs, "%d")
    np.savetxt(folder / "ratings.csv", np.c_[pairs, rng.integers(1, 6, len(pairs))], "%d", ",")
    inputs = {"embeddings": "vectors.npy", "rsvd": "vectors.npy"}
    inputs |= {"pagerank": "links.txt", "recommender": "ratings.csv"}
    commands = {"rsvd_paper": [str(EXAMPLES / "rsvd_paper.py")]} | {
        name: [str(EXAMPLES / f"{name}.py"), f"--set=path={file}"] for name, file in inputs.items()
    }
    if quick:
        return {"rsvd": commands["rsvd"]}
    # Planning reads only the header, so the file is one hole and takes no room.
    np.lib.format.open_memmap(folder / "large.npy", "w+", np.float32, (50_000_000, 768))
    return commands | {"embeddings_large": [commands["embeddings"][0], "--set=path=large.npy"]}


def plan_seconds(arguments: list[str], folder: Path) -> float:
    """From the interpreter's start, and without the user's saved prices and profiles."""
    command = [sys.executable, "-m", "cumulon", "plan", *arguments]
    environment = os.environ | {"XDG_DATA_HOME": str(folder / "saved")}
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def against_a_multiply(search_seconds: float, quick: bool) -> dict[str, float]:
    """The unit is the median of the multiplies, which take turns with the plans."""
    size = 512 if quick else 4096
    seconds, multiplies = {"paper_search": search_seconds}, [multiply_seconds(size)]
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in example_commands(Path(folder), quick).items():
            seconds[f"plan_{name}"] = plan_seconds(arguments, Path(folder))
            multiplies.append(multiply_seconds(size))
    unit = float(np.median(multiplies))
    ratios = {f"{name}_multiplies": each / unit for name, each in seconds.items()}
    return {"multiply_seconds": unit} | ratios


def against_the_oracle(advice: cm.Advice, cells: int) -> dict[str, Any]:
    """The reference does only the paper's greedy search, and is given the job times and traces."""
    problem = advice.problem
    grid_search = CurveSearch(
        problem, Clusters(problem, survey(problem).baseline), advice.budget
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
    started = time.perf_counter()
    rsvd = cm.optimize(paper_rsvd_1(), **terms)
    rsvd_seconds = time.perf_counter() - started
    figures: dict[str, Any] = {"kind": "measured"}
    for name, jobs in (("mm_50", 50), ("mm_1000", 1000))[: 1 if quick else 2]:
        # Read factor 1 makes the longest recoveries, and so the most work for the model.
        seconds = cm.optimize(multiply_chain(jobs, read_factor=1), **terms).search_seconds
        figures |= {f"{name}_seconds": seconds, f"{name}_over_rsvd": seconds / rsvd.search_seconds}
    figures["peak_resident_mib"] = peak_resident_mib()
    figures |= against_a_multiply(rsvd_seconds, quick)
    figures |= against_the_oracle(rsvd, 10 if quick else 200)
    return figures


if __name__ == "__main__":
    main()
