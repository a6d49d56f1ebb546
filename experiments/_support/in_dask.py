"""Runs the speed benchmark's programs in dask.array, on two workers."""

import logging
import statistics
import time
import uuid
from types import SimpleNamespace
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import slices_from_chunks
from distributed import Client, wait

from experiments._support.workloads import DAMPING, Workload

PATIENCE_SECONDS = 15
"""dask.array gets no further run once it has used this much. One run is cut off at twice it."""
NEWTON_TOLERANCE = 1e-4
"""On the mean gradient, as scikit-learn's."""


def in_dask(workload: Workload, arrays: list[Any], repeats: int, edge: int) -> dict[str, Any]:
    # It takes only csr_matrix as sparse chunks.
    arrays = [a if isinstance(a, np.ndarray) else scipy.sparse.csr_matrix(a) for a in arrays]
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.ERROR,
    }
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        inputs = [_resident(client, array, edge) for array in arrays]
        seconds: list[float] = []
        while len(seconds) < repeats and sum(seconds) < PATIENCE_SECONDS:
            started = time.perf_counter()
            results = client.compute(workload.program(_MODULE, *inputs))
            try:
                wait(results, timeout=2 * PATIENCE_SECONDS)
            except TimeoutError:
                return {"dask_seconds": f"over {2 * PATIENCE_SECONDS}"}
            client.gather(results)
            seconds.append(round(time.perf_counter() - started, 4))
            del results
    return {"dask_seconds": statistics.median(seconds)}


def _resident(client: Client, array: Any, edge: int) -> Any:
    """Sent chunk by chunk: inside a graph, large arrays would choke the scheduler."""
    layout = da.empty(array.shape, chunks=edge, dtype=array.dtype)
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


# What follows is what dask.array lacks, written as a textbook has it.


def _matrix_power(A: Any, n: int) -> Any:
    half = A if n < 4 else _matrix_power(A, n // 2)
    return half @ half @ A if n % 2 else half @ half


def _logistic_regression(X: Any, y: Any) -> list[Any]:
    """By Newton's method."""
    X = da.hstack([X, da.ones((len(X), 1), chunks=(X.chunks[0], 1))]).rechunk({1: -1})
    weights, penalty = np.zeros(X.shape[1]), np.r_[np.ones(X.shape[1] - 1), 0]
    while True:
        p = 1 / (1 + da.exp(-(X @ weights)))
        gradient, hessian = da.compute(
            X.T @ (p - y) + penalty * weights, (X.T * (p * (1 - p))) @ X + np.diag(penalty)
        )
        if abs(gradient).max() < NEWTON_TOLERANCE * len(X):
            return [weights[:-1], weights[-1]]
        weights = weights - np.linalg.solve(hessian, gradient)


def _kmeans(X: Any, k: int, init: Any, max_iter: int, tol: float) -> Any:
    centres = init
    for _ in range(max_iter):
        labels = ((centres**2).sum(axis=1) - 2 * (X @ centres.T)).argmin(axis=1)
        members = (labels[:, None] == np.arange(k)).astype(float)
        centres = members.T @ X / members.sum(axis=0)[:, None]
    return SimpleNamespace(cluster_centers=centres, labels=labels)


def _ridge(X: Any, y: Any) -> list[Any]:
    centred = X - (mean := X.mean(axis=0))
    gram, right, mean, y_mean = da.compute(centred.T @ centred, centred.T @ y, mean, y.mean())
    coef = np.linalg.solve(gram + np.eye(len(gram)), right)
    return [coef, y_mean - mean @ coef]


def _pca(X: Any, k: int) -> Any:
    variances, vectors = np.linalg.eigh(da.cov(X.T).compute())
    return SimpleNamespace(explained_variance=variances[::-1][:k], components=vectors.T[::-1][:k])


def _nearest_neighbors(X: Any, k: int) -> list[Any]:
    """The nearest of all is the row itself."""
    X = X.rechunk((4096, -1))
    lengths = (X**2).sum(axis=1)
    squares = lengths[:, None] + lengths - 2 * da.dot(X, X.T)
    return [da.sqrt(da.topk(squares, -k - 1)[:, 1:]), da.argtopk(squares, -k - 1)[:, 1:]]


def _pagerank(G: Any, max_iter: int, tol: float) -> list[Any]:
    n = G.shape[0]
    scores = da.full((n, 1), 1 / n, chunks=(G.chunks[0], 1))
    outgoing = da.dot(G, da.ones_like(scores))
    share = DAMPING / da.where(outgoing == 0, np.inf, outgoing)
    for _ in range(max_iter):
        restart = (DAMPING * da.where(outgoing == 0, scores, 0).sum() + 1 - DAMPING) / n
        scores = da.dot(G.T, scores * share) + restart
    return [scores[:, 0]]


_MODULE = SimpleNamespace(
    # Its @ refuses sparse chunks.
    matmul=da.dot,
    exp=da.exp,
    linalg=SimpleNamespace(
        norm=da.linalg.norm,
        solve=da.linalg.solve,
        cholesky=lambda A: da.linalg.cholesky(A, lower=True),
        matrix_power=_matrix_power,
    ),
    algorithms=SimpleNamespace(
        logistic_regression=_logistic_regression,
        kmeans=_kmeans,
        ridge=_ridge,
        pca=_pca,
        nearest_neighbors=_nearest_neighbors,
        pagerank=_pagerank,
    ),
)
