"""One pass over an input in a bucket that is far larger than the nodes' memory and disk."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

import cumulon as cm
from cumulon.tiles.grid import Tile
from experiments._support.common import experiment
from experiments._support.disk_use import sampling_disks
from tests.support.helpers import relative_error
from tests.support.processes import peak_resident_mib
from tests.support.s3_proxy import S3Proxy

INPUT_BYTES, QUICK_BYTES = 2**32, 2**25
LATENCY_SECONDS = 0.03
MIB = 2**20


def _write_parquet(path: Path, values: Tile, group_rows: int | None = None) -> None:
    names = list(map(str, range(values.shape[1])))
    pq.write_table(pa.table(list(np.asfortranarray(values).T), names), path, group_rows)


def _write_zarr(path: Path, values: Tile, **options: Any) -> None:
    zarr.create_array(path, data=values, **options)


class Case(NamedTuple):
    name: str
    columns: int
    write: Callable[[Path, Tile], None]
    is_transposed: bool = False


CASES = {
    "tall npy": Case("X.npy", 256, np.save),
    "npy of 2,048 columns": Case("X.npy", 2048, np.save),
    "wide npy": Case("X.npy", 256, lambda path, values: np.save(path, values.T.copy()), True),
    "Parquet, default row groups": Case("X.parquet", 128, _write_parquet),
    "Parquet, small row groups": Case("X.parquet", 256, partial(_write_parquet, group_rows=2**14)),
    "Zarr, default chunks": Case("X.zarr", 256, _write_zarr),
    "Zarr, shards": Case(
        "X.zarr", 256, partial(_write_zarr, chunks=(512, 256), shards=(2**16, 256))
    ),
}


def _run(url: str, workdir: str, is_transposed: bool) -> tuple[Tile, dict[str, float]]:
    with TemporaryDirectory() as name:
        os.environ["TMPDIR"] = tempfile.tempdir = name
        with cm.LocalCluster(primary=0, transient=2, memory_limit="512MiB") as cluster:
            pids = [node.pid for node in cluster.nodes]
            with sampling_disks(Path(name), pids) as disk_bytes:
                start, X = time.monotonic(), cm.load(url)
                program = cm.Program(G=X @ X.T if is_transposed else X.T @ X)
                gram = cm.run(program, cluster, workdir=workdir)["G"]
                seconds = time.monotonic() - start
            memory_mib = max(map(peak_resident_mib, pids))
    return gram, {"seconds": seconds, "memory_mib": memory_mib, "disk_mib": max(disk_bytes) / MIB}


def measure(case: Case, nbytes: int, latencies: list[float]) -> dict[str, Any]:
    """One run for each latency, each with a new driver process. Counts are the most of any."""
    values = np.random.default_rng(0).standard_normal((nbytes // 8 // case.columns, case.columns))
    expected, runs = values.T @ values, []
    with TemporaryDirectory() as name, closing(S3Proxy()) as proxy, proxy.as_aws():
        case.write(Path(name, case.name), values)
        del values
        file_bytes = sum(path.stat().st_size for path in Path(name).rglob("*") if path.is_file())
        url, workdir = f"{proxy.new_bucket(name)}/{case.name}", f"{proxy.new_bucket()}/work"
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            for latency in latencies:
                proxy.reset()
                proxy.latency_seconds = latency
                gram, figures = pool.submit(_run, url, workdir, case.is_transposed).result()
                gets = proxy.total("GET", key=case.name)
                figures |= {"gets": gets.requests, "read_ratio": gets.bytes_read / file_bytes}
                runs.append(figures | {"relative_error": relative_error(gram, expected)})
    seconds = {
        latency: statistics.median(
            r["seconds"] for r, at in zip(runs, latencies, strict=True) if at == latency
        )
        for latency in latencies
    }
    worst = {key: max(run[key] for run in runs) for key in runs[0]}
    ratio = seconds[max(latencies)] / seconds[min(latencies)]
    return worst | {"seconds": seconds[min(latencies)], "latency_ratio": ratio}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """X.T @ X over 4 GiB of float64 in a bucket, on two transient nodes of 512 MiB and no primary.

    The bucket is a server on this computer. The wide .npy holds the transpose, and its program is
    X @ X.T. Times include cm.load, and are medians of three, taken in turns with those that have
    30 ms added to each request. It needs Linux, and 16 GiB of memory to write the inputs.
    """
    nbytes, repeats = (QUICK_BYTES, 1) if quick else (INPUT_BYTES, 3)
    latencies = [0, LATENCY_SECONDS] * repeats
    figures = {name: measure(case, nbytes, latencies) for name, case in CASES.items()}
    return {"kind": "measured", "allowed_npy_gets": nbytes // (4 * MIB) + 20, **figures}


if __name__ == "__main__":
    main()
