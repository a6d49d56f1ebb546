"""PageRank over an edge list that is larger than a node's memory, and over a tenth of it."""

import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import scipy.sparse

import cumulon as cm
from experiments._support.common import experiment
from tests.support.processes import peak_resident_mib

EDGES_PER_VERTEX = 10
ITERATIONS = 20
DAMPING = 0.85
CHUNK_LINES = 10**6


def _edges(lines: int) -> Iterator[np.ndarray]:
    """In no order. Low ids get more edges: half of them go to the first quarter."""
    rng, vertices = np.random.default_rng(0), lines // EDGES_PER_VERTEX
    for start in range(0, lines, CHUNK_LINES):
        shares = rng.random((2, min(CHUNK_LINES, lines - start)))
        shares[1] **= 2
        yield (shares * vertices).astype(np.int32)


def _write(path: Path, lines: int) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    with path.open("wb") as file:
        for sources, targets in _edges(lines):
            pyarrow.csv.write_csv(pa.table({"from": sources, "to": targets}), file, options)


def _run(path: Path, relabel: bool = False) -> dict[str, Any]:
    warnings.filterwarnings("ignore", ".*(repeated edge|have gaps)")
    with cm.LocalCluster(primary=1, transient=1, memory_limit="1GiB") as cluster:
        started = time.perf_counter()
        G = cm.load(path, relabel=relabel)
        load_seconds = time.perf_counter() - started
        scores = cm.algorithms.pagerank(G, DAMPING, max_iter=ITERATIONS, tol=0).scores
        cm.run(cm.Program(scores=scores), cluster, out=path.parent)
        seconds = time.perf_counter() - started
        peaks = {f"{node.role}_peak_mib": peak_resident_mib(node.pid) for node in cluster.nodes}
    return {
        "file_gib": round(path.stat().st_size / 2**30, 2),
        "seconds": round(seconds, 2),
        "of_which_in_load": round(load_seconds, 2),
        "driver_peak_mib": peak_resident_mib(),
        **peaks,
    }


def _error(folder: Path, lines: int) -> float:
    """Of the saved scores, against the same iterations in SciPy."""
    ends = np.concatenate(list(_edges(lines)), axis=1)
    n = int(ends.max()) + 1
    G = scipy.sparse.csr_array((np.ones(lines, bool), tuple(ends)), (n, n)).astype(float)
    outgoing, scores = G.sum(axis=1), np.full(n, 1 / n)
    share = np.divide(DAMPING, outgoing, out=np.zeros(n), where=outgoing > 0)
    for _ in range(ITERATIONS):
        restart = (DAMPING * scores[outgoing == 0].sum() + 1 - DAMPING) / n
        scores = (scores * share) @ G + restart
    return float(abs(np.load(folder / "scores.npy") - scores).sum())


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Load an unsorted edge list of 100 million lines and run 20 iterations of PageRank, on 1 + 1
    nodes of 1 GiB, and save the scores. Then the same with 10 million lines. Each size has a new
    driver process and is run once. The error is the sum of the differences from SciPy's scores.
    """
    most_lines, runs = 3 * 10**6 if quick else 10**8, []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for lines in (most_lines, most_lines // 10):
            with TemporaryDirectory() as name:
                pool.submit(_write, path := Path(name) / "graph.edges", lines).result()
                run = pool.submit(_run, path).result()
                runs.append(run | {"error": pool.submit(_error, path.parent, lines).result()})
    return {
        "kind": "measured",
        f"{most_lines:,} lines": runs[0],
        "a tenth of the lines": runs[1],
        "ratio_to_a_tenth": runs[0]["seconds"] / runs[1]["seconds"],
    }


if __name__ == "__main__":
    main()
