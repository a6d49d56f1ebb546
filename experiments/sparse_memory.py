"""Each node's peak memory on a large sparse matrix, with the answers checked against SciPy."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, svds

import cumulon as cm
from experiments._support.common import experiment
from tests.support.processes import peak_resident_mib

RANK = 16


def _measure(build: Callable[[], cm.Matrix]) -> tuple[Any, dict[str, Any]]:
    with cm.LocalCluster(primary=1, transient=1, memory_limit="2GiB") as cluster:
        started = time.perf_counter()
        value = build().compute(cluster)
        seconds = round(time.perf_counter() - started, 2)
        peaks = {f"{node.role}_peak_mib": peak_resident_mib(node.pid) for node in cluster.nodes}
    return value, {"seconds": seconds, **peaks}


@experiment
def main(quick: bool) -> dict[str, Any]:
    """A masked product's sum and a PCA, at rank 16, of a 200,000 x 200,000 matrix with a million
    entries. Times include compiling and sending the inputs, on a new cluster of 1 + 1 nodes.
    """
    n, entries = (5_000, 25_000) if quick else (200_000, 1_000_000)
    rng = np.random.default_rng(0)
    M = scipy.sparse.random_array((n, n), density=entries / n**2, rng=rng)
    W, H = rng.normal(size=(n, RANK)), rng.normal(size=(RANK, n))
    total, masked = _measure(lambda: (cm.asarray(M) * (cm.asarray(W) @ H)).sum())
    expected = M.data @ np.einsum("ij,ji->i", W[M.row], H[:, M.col])

    # Random entries alone have no leading components to find, so a few columns are made heavy.
    weights = np.ones(n)
    weights[:RANK] = np.linspace(100, 30, RANK)
    X = scipy.sparse.csr_array((M.data * weights[M.col], (M.row, M.col)), M.shape)
    values, pca = _measure(lambda: cm.algorithms.pca(X, RANK, random_state=0).singular_values)
    mean = np.bincount(X.indices, X.data, n) / n
    centred = LinearOperator(
        X.shape,
        matvec=lambda v: X @ v.ravel() - mean @ v.ravel(),
        rmatvec=lambda u: X.T @ u.ravel() - mean * u.sum(),
        dtype=float,
    )
    exact = np.sort(svds(centred, RANK, rng=0)[1])[::-1]
    return {
        "kind": "measured",
        "size": n,
        "entries": M.nnz,
        "masked_sum": masked | {"relative_error": float(abs(total / expected - 1))},
        "pca": pca | {"relative_error": float(np.abs(values / exact - 1).max())},
    }


if __name__ == "__main__":
    main()
