"""cumulon beside the library that users would pick instead, and dask.array, on the same cores."""

import subprocess
import sys
import tempfile
import timeit
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import scipy.io
from threadpoolctl import threadpool_limits

import cumulon as cm
from experiments._support.common import hardware, report
from experiments._support.in_dask import in_dask
from experiments._support.in_turns import in_turns
from experiments._support.workloads import WORKLOADS, Workload, random_graph

CORES = 2
PEAK_EDGE = 3072
DASK_START = """
import distributed
cluster = distributed.LocalCluster(
    n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
)
distributed.Client(cluster)
print(flush=True)
cluster.close()
"""
CUMULON_START = """
import cumulon as cm
with cm.LocalCluster(primary=1, transient=1):
    print(flush=True)
"""


def against_peer(workload: Workload, arrays: list[Any], repeats: int) -> dict[str, Any]:
    with cm.LocalCluster(primary=1, transient=1) as cluster, threadpool_limits(CORES):
        inputs = [cm.asarray(array).persist(cluster) for array in arrays]

        def run() -> list[Any]:
            outputs = {f"Y{n}": y for n, y in enumerate(workload.program(cm, *inputs))}
            result = cm.run(cm.Program(**outputs), cluster)
            return [result[name] for name in outputs]

        def error(found: Any, expected: Any) -> float:
            return workload.error(found, expected, *arrays)

        figures = in_turns(partial(workload.by_peer, *arrays), run, error, repeats)
    return {"peer": workload.peer, "target": workload.target} | figures


@cache
def peak_flops_per_second(dtype: np.dtype[Any], edge: int) -> float:
    """The best of five large products by BLAS alone, into memory that is already there."""
    A, B, C = np.random.default_rng(0).random((3, edge, edge), dtype)
    with threadpool_limits(CORES):
        return 2 * edge**3 / min(timeit.repeat(lambda: np.matmul(A, B, out=C), number=1, repeat=5))


def load_mtx(divisor: int, repeats: int) -> dict[str, Any]:
    read: Any = scipy.io.mmread
    (G,) = random_graph(divisor)
    G.data = np.random.default_rng(1).random(G.nnz)
    with tempfile.TemporaryDirectory() as folder, cm.LocalCluster(1, 1) as cluster:
        scipy.io.mmwrite(path := Path(folder) / "graph.mtx", G)
        return {"peer": "SciPy", "target": 1.5} | in_turns(
            lambda: read(path).tocsr().sum(),
            lambda: cm.run(cm.Program(total=cm.load(path).sum()), cluster)["total"],
            lambda found, expected: float(abs(found / expected - 1)),
            repeats,
        )


def start_cluster(_: int, repeats: int) -> dict[str, Any]:
    """Until a new process says that its cluster is ready. Closing it is not timed."""

    def start(program: str) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
        assert process.stdout and process.stdout.readline()
        return process

    starts = partial(start, DASK_START), partial(start, CUMULON_START)
    figures = in_turns(*starts, None, repeats, after=lambda process: process.communicate())
    return {"peer": "distributed", "target": 0.8} | figures


OTHER_ROWS = {"load_mtx": load_mtx, "start_cluster": start_cluster}


def _row(name: str, divisor: int, repeats: int, with_dask: bool) -> dict[str, Any]:
    if name in OTHER_ROWS:
        return OTHER_ROWS[name](divisor, repeats)
    workload = WORKLOADS[name]
    arrays = workload.inputs(divisor)
    figures = against_peer(workload, arrays, repeats)
    if workload.flops:
        peak = peak_flops_per_second(arrays[0].dtype, PEAK_EDGE // divisor)
        speed = workload.flops(*arrays) / figures["cumulon_seconds"]
        figures |= {"peak_gflops": round(peak / 1e9), "share_of_peak": round(speed / peak, 2)}
    if with_dask:
        figures |= in_dask(workload, arrays, repeats, workload.chunk_edge // divisor)
    return figures


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice([*WORKLOADS, *OTHER_ROWS]))
@click.option("--dask/--no-dask", "with_dask", default=True, help="Time dask.array too.")
@click.option("--repeats", default=5, help="How many runs each side gets.")
@click.option("--quick", is_flag=True, help="A small size, to check that it runs.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def main(rows: Sequence[str], with_dask: bool, repeats: int, quick: bool, as_json: bool) -> None:
    """Medians of five runs of ROWS, by default all, with cumulon's in turns with the peer's.

    The inputs are resident, by `persist`. cumulon's time includes building and compiling the
    program, moving tiles, and bringing the results back as arrays.
    """
    divisor, repeats = (25, 1) if quick else (1, repeats)
    figures: dict[str, Any] = {"hardware": hardware(), "kind": "measured"}
    for name in rows or (["multiply", "load_mtx"] if quick else [*WORKLOADS, *OTHER_ROWS]):
        figures[name] = _row(name, divisor, repeats, with_dask)
        if as_json:
            click.echo(f"{name}: {figures[name]}", err=True)
    report(figures, as_json)


if __name__ == "__main__":
    main()
