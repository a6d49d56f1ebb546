"""How much dearer the plans are that the coarser search finds for long programs."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import cumulon as cm
from experiments._support.common import experiment
from tests.support.paper import advise, multiply_chain

CASES = {"read_factor_1": (30_720, 1, 20), "own_splits": (12_288, None, 30)}
"""The size, the read factor and the most spot nodes. A full search takes 20 s for each count."""


def _cheapest_cell(advice: cm.Advice) -> float:
    sigma = advice.problem.least_chance
    return min(cell.expected_cost for cell in advice.grid if cell.is_feasible(sigma))


def _compare(name: str, quick: bool) -> dict[str, float]:
    size, read_factor, most = CASES[name]
    program = multiply_chain(20 if quick else 100, size, read_factor)
    coarse, full = (advise(program, quick, max_transient=most, thorough=t) for t in (False, True))
    return {
        "best_cell_coarse_over_full": round(_cheapest_cell(coarse) / _cheapest_cell(full), 4),
        "advice_coarse_over_full": round(coarse.expected_cost / full.expected_cost, 4),
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Plan two chains of 100 multiplies both ways, and compare their expected costs."""
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        rows = processes.map(_compare, CASES, [quick] * len(CASES))
        return {"kind": "simulated"} | dict(zip(CASES, rows, strict=True))


if __name__ == "__main__":
    main()
