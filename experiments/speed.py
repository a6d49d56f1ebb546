"""Five workloads in cumulon, beside NumPy and SciPy and beside dask.array, on the same cores."""

import logging
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import slices_from_chunks
from distributed import Client, wait
from threadpoolctl import threadpool_limits

import cumulon as cm
from experiments._support.common import experiment
from experiments._support.workloads import WORKLOADS, Workload

DASK_PATIENCE_SECONDS = 15
"""dask.array gets no further run once it has used this much. One run is cut off at twice it."""


def _timed(action: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = action()
    return round(time.perf_counter() - started, 6), result


def against_numpy(workload: Workload, arrays: list[Any], repeats: int) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {"numpy": [], "cumulon": []}
    with cm.LocalCluster(primary=1, transient=1) as cluster:
        cores = sum(node.slots for node in cluster.nodes)
        inputs = [cm.asarray(array).persist(cluster) for array in arrays]

        def run() -> cm.Result:
            outputs: dict[str, Any] = {
                f"Y{n}": y for n, y in enumerate(workload.program(cm, *inputs))
            }
            return cm.run(cm.Program(**outputs), cluster)

        for _ in range(repeats):
            with threadpool_limits(cores):
                taken, expected = _timed(lambda: workload.by_hand(*arrays))
            seconds["numpy"].append(taken)
            taken, result = _timed(run)
            seconds["cumulon"].append(taken)
            error = np.linalg.norm(result["Y0"] - expected[0]) / np.linalg.norm(expected[0])
            flops = [result.stats[f"flops_on_{role}"] for role in ("primary", "transient")]
            del expected, result
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {
        "numpy_seconds": medians["numpy"],
        "cumulon_seconds": medians["cumulon"],
        "ratio": round(medians["cumulon"] / medians["numpy"], 3),
        "least_share_of_flops": round(min(flops) / sum(flops), 3),
        "relative_error": float(error),
        "runs": seconds,
    }


def _dask_power(A: Any, n: int) -> Any:
    """dask.array has no matrix_power, so this squares as NumPy's does."""
    half = A if n < 4 else _dask_power(A, n // 2)
    return half @ half @ A if n % 2 else half @ half


def in_dask(workload: Workload, arrays: list[Any], repeats: int, edge: int) -> dict[str, float]:
    # Its @ refuses sparse chunks, and its dot takes only csr_matrix.
    linalg = SimpleNamespace(norm=da.linalg.norm, matrix_power=_dask_power)
    xp = SimpleNamespace(matmul=da.dot, linalg=linalg)
    arrays = [a if isinstance(a, np.ndarray) else scipy.sparse.csr_matrix(a) for a in arrays]
    figures: dict[str, float] = {}
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.ERROR,
    }
    for name, chunks in (("dask_automatic_seconds", "auto"), ("dask_chosen_seconds", edge)):
        with Client(n_workers=2, threads_per_worker=1, **options) as client:
            inputs = [_resident(client, array, chunks) for array in arrays]
            seconds: list[float] = []
            while len(seconds) < repeats and sum(seconds) < DASK_PATIENCE_SECONDS:
                started = time.perf_counter()
                try:
                    results = client.compute(workload.program(xp, *inputs))
                    wait(results, timeout=2 * DASK_PATIENCE_SECONDS)
                    client.gather(results)
                except TimeoutError:
                    figures[f"{name}_cut_off"] = True
                seconds.append(round(time.perf_counter() - started, 6))
                del results
            figures[name] = statistics.median(seconds)
    return figures


def _resident(client: Client, array: Any, chunks: Any) -> Any:
    """Sent chunk by chunk: inside a graph, large arrays would choke the scheduler."""
    layout = da.empty(array.shape, chunks=chunks, dtype=array.dtype)
    name = f"input-{uuid.uuid4().hex}"
    blocks = np.empty(layout.numblocks, object)
    for index, region in zip(
        np.ndindex(blocks.shape), slices_from_chunks(layout.chunks), strict=True
    ):
        blocks[index] = client.scatter(array[region], hash=False)
    graph = {(name, *index): blocks[index] for index in np.ndindex(blocks.shape)}
    held = da.Array(graph, name, layout.chunks, meta=array[(slice(0),) * array.ndim])
    held = held.persist()
    wait(held)
    return held


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Medians of five runs, cumulon's in turns with NumPy's. Start-up is excluded.

    The inputs are resident: for cumulon, on the primary node alone. Its time includes building and
    compiling the program, moving tiles, and bringing the results back as arrays.
    """
    divisor, repeats = (32, 1) if quick else (1, 5)
    figures: dict[str, Any] = {"kind": "measured"}
    for name, workload in WORKLOADS.items():
        arrays = workload.inputs(divisor)
        figures[name] = against_numpy(workload, arrays, repeats)
        if not quick or name == "multiply":
            figures[name] |= in_dask(workload, arrays, repeats, workload.chunk_edge // divisor)
        print(name, figures[name], file=sys.stderr)
    return figures


if __name__ == "__main__":
    main()
