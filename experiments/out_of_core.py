"""Two multiplies over a file far larger than the nodes' memory, beside the same in memory."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import cumulon as cm
from experiments._support.common import experiment
from tests.support.processes import peak_resident_mib

COLUMNS = 1024


def _run(folder: Path, rows: int, memory_limit: str) -> dict[str, Any]:
    W1, W2 = np.random.default_rng(1).normal(size=(2, COLUMNS, COLUMNS))
    A = cm.load(folder / f"{rows}.npy")
    # As written, so that the intermediate is as large as the input.
    program = cm.Program(Y=A @ W1 @ W2, rewrite=False)
    with cm.LocalCluster(primary=1, transient=1, memory_limit=memory_limit) as cluster:
        seconds = cm.run(program, cluster, out=folder).stats["seconds"]
        peaks = {f"{node.role}_peak_mib": peak_resident_mib(node.pid) for node in cluster.nodes}
    peaks["driver_peak_mib"] = peak_resident_mib()
    a, y = (np.load(folder / name, "r")[:: rows // 50] for name in (f"{rows}.npy", "Y.npy"))
    error = float(np.linalg.norm(y - a @ W1 @ W2) / np.linalg.norm(y))
    (folder / "Y.npy").unlink()
    return {"seconds": round(seconds, 2), **peaks, "relative_error": error}


def _summary(runs: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    seconds = [run["seconds"] for run in runs]
    worst = {key: max(run[key] for run in runs) for key in runs[0]}
    return worst | {"seconds": statistics.median(seconds), "runs": seconds}


def _write_input(folder: Path, rows: int) -> None:
    cm.run(cm.Program(A=cm.random.uniform(size=(rows, COLUMNS), seed=0)), out=folder)
    (folder / "A.npy").rename(folder / f"{rows}.npy")


@experiment
def main(quick: bool) -> dict[str, Any]:
    """A random 4 GiB .npy of 1,024 columns, on 1 + 1 nodes of 512 MiB, saved to a file. Then the
    same with memory to spare, and with a tenth of the rows. Each run has a new driver process.
    Times are medians of three, taken in turns; memory is the most of any.
    """
    rows, repeats = (10_000, 1) if quick else (2**32 // 8 // COLUMNS, 3)
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with TemporaryDirectory() as name, pool:
        folder = Path(name)
        list(pool.map(_write_input, [folder] * 2, [rows, rows // 10]))
        cases = [(rows, "512MiB"), (rows, "64GiB"), (rows // 10, "512MiB")]
        runs = [[pool.submit(_run, folder, *c).result() for c in cases] for _ in range(repeats)]
    limited, in_memory, tenth = map(_summary, zip(*runs, strict=True))
    return {
        "kind": "measured",
        "512 MiB": limited,
        "in memory": in_memory,
        "a tenth of the rows": tenth,
        "ratio_to_in_memory": limited["seconds"] / in_memory["seconds"],
        "ratio_to_a_tenth": limited["seconds"] / tenth["seconds"],
    }


if __name__ == "__main__":
    main()
