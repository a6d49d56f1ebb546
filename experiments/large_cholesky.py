"""A Cholesky factorisation far larger than the nodes' memory, in turns with SciPy's."""

import hashlib
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits

import cumulon as cm
from experiments._support.common import experiment
from tests.support.processes import peak_resident_mib

CORES = 2
HIT_AT = 0.15
"""Of the tasks, most of which only put the output together. This is in a middle panel."""


def _write_input(path: Path, side: int) -> None:
    A = np.random.default_rng(0).standard_normal((side, side))
    A += A.T
    A[np.diag_indices(side)] += 4 * side**0.5
    np.save(path, A)


def _by_scipy(folder: Path) -> dict[str, float]:
    started = time.perf_counter()
    A = np.load(folder / "A.npy")
    loaded = time.perf_counter()
    with threadpool_limits(CORES):
        L = scipy.linalg.cholesky(A, lower=True)
    factored = time.perf_counter()
    np.save(folder / "expected.npy", L)
    return {"seconds": time.perf_counter() - started, "factor_seconds": factored - loaded}


def _by_cumulon(folder: Path, hit_at: float | None = None) -> dict[str, Any]:
    """Its time includes compiling, and the nodes' imports, but not starting them."""
    (folder / "out" / "L.npy").unlink(missing_ok=True)
    with cm.LocalCluster(primary=1, transient=1, memory_limit="512MiB") as cluster:
        started = time.perf_counter()
        program = cm.Program(L=cm.linalg.cholesky(cm.load(folder / "A.npy")))
        stats = cm.run(program, cluster, out=folder / "out", hit_at=hit_at).stats
        seconds = time.perf_counter() - started
        alive = [node for node in cluster.nodes if not hit_at or node.role == "primary"]
        peaks = {f"{node.role}_peak_mib": peak_resident_mib(node.pid) for node in alive}
    counts = {key: stats[key] for key in ("hits", "tiles_recomputed", "flops_on_transient")}
    return {"seconds": seconds, **peaks, **counts}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def measure(side: int, repeats: int) -> dict[str, Any]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        _write_input(folder / "A.npy", side)
        turns = [(_by_scipy(folder), _by_cumulon(folder)) for _ in range(repeats)]
        L, expected = (np.load(folder / each, "r") for each in ("out/L.npy", "expected.npy"))
        error = float(np.linalg.norm(L - expected) / np.linalg.norm(expected))
        digest = _digest(folder / "out" / "L.npy")
        hit = _by_cumulon(folder, hit_at=HIT_AT)
        hit["same_bits"] = _digest(folder / "out" / "L.npy") == digest
    by_scipy, by_cumulon = zip(*turns, strict=True)
    scipy_seconds = {key: statistics.median(run[key] for run in by_scipy) for key in by_scipy[0]}
    seconds = statistics.median(run["seconds"] for run in by_cumulon)
    return {
        "kind": "measured",
        "side": side,
        "ratio": seconds / scipy_seconds["seconds"],
        "ratio_to_the_factorisation_alone": seconds / scipy_seconds["factor_seconds"],
        "seconds": seconds,
        "scipy": scipy_seconds,
        "runs": [[round(run["seconds"], 2) for run in turn] for turn in turns],
        **{key: max(run[key] for run in by_cumulon) for key in by_cumulon[0] if "peak" in key},
        "relative_error": error,
        "through_a_hit": hit,
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """The factor of a 12,000 x 12,000 .npy, saved to a file, on 1 + 1 nodes of 512 MiB. SciPy loads
    the same file, factors it in memory on as many cores, and saves the result. Times are medians
    of three. A last run has its transient node killed.
    """
    return measure(5200, 1) if quick else measure(12_000, 3)


if __name__ == "__main__":
    main()
