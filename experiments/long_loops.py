"""How the time and memory of an unrolled loop grow with its length."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

import cumulon as cm
from experiments._support.common import experiment
from tests.support.processes import peak_resident_mib


def _power_iteration(iterations: int) -> dict[str, float]:
    A, x = cm.asarray(np.random.default_rng(0).random((50, 50))), cm.ones(50)
    (A @ x).compute()
    idle_mib, started = peak_resident_mib(), time.perf_counter()
    for _ in range(iterations):
        x = A @ x
        x = x / cm.linalg.norm(x)
    jobs = cm.run(cm.Program(x=x)).stats["jobs"]
    seconds = round(time.perf_counter() - started, 2)
    return {"jobs": jobs, "seconds": seconds, "added_mib": peak_resident_mib() - idle_mib}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Build, compile and run 1,000 and 10,000 power iterations, each in a new process."""
    counts = (20, 200) if quick else (1_000, 10_000)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        short, long = pool.map(_power_iteration, counts)
    return {
        "kind": "measured",
        f"{counts[0]} iterations": short,
        f"{counts[1]} iterations": long,
        "time_ratio": long["seconds"] / short["seconds"],
        "memory_ratio": long["added_mib"] / max(short["added_mib"], 1),
    }


if __name__ == "__main__":
    main()
