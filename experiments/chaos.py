"""Many seeded fault schedules. Every run must end, with the bits of one without faults."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from typing import Any

from experiments._support.common import experiment
from tests.support.chaos import calm_run, real, simulated
from tests.support.chaos_files import simulated_with_files


@experiment
def main(quick: bool) -> dict[str, Any]:
    """10,000 simulated schedules, 2,000 more between files, and 200 real ones: SIGKILL, SIGSTOP,
    SIGTERM, joins, driver kills, outages and damaged tile files. Counts what happened; anything
    wrong is listed as FAILED, with its seed.
    """
    simulations, runs = (20, 2) if quick else (10_000, 200)
    figures: dict[str, Any] = {"kind": "simulated and measured"}
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        counts = sum(processes.map(simulated, range(simulations), chunksize=10), Counter())
        with_files = processes.map(simulated_with_files, range(simulations // 5), chunksize=10)
        figures[f"{simulations // 5} simulated between files"] = dict(sum(with_files, Counter()))
    figures[f"{simulations} simulated"] = dict(counts)
    calm_run()
    with ThreadPoolExecutor(2) as threads:
        figures[f"{runs} real"] = dict(sum(threads.map(real, range(runs)), Counter()))
    return figures | {"failures": str(figures).count("FAILED")}


if __name__ == "__main__":
    main()
