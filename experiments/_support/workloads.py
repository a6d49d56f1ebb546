"""The programs of the speed benchmark, each with the peer that users would pick instead."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestNeighbors

CENTRES, LLOYD_ITERATIONS, COMPONENTS, NEIGHBORS = 32, 20, 10, 10
DAMPING, PAGERANK_ITERATIONS = 0.85, 30


def _relative_error(found: Any, expected: Any, *_: Any) -> float:
    return float(np.linalg.norm(found[0] - expected[0]) / np.linalg.norm(expected[0]))


class Workload(NamedTuple):
    inputs: Callable[[int], list[Any]]
    """Makes the inputs, with their sizes divided by its argument."""
    program: Callable[..., list[Any]]
    """Takes an array module, such as `cumulon`, and then the inputs."""
    by_peer: Callable[..., list[Any]]
    """With the peer's defaults, or by hand in the best order."""
    peer: str
    target: float
    """The most that cumulon's time should be, over the peer's."""
    chunk_edge: int
    """The edge of the chunks chosen for dask.array."""
    flops: Callable[..., float] | None = None
    """Of a dense workload, from its inputs."""
    error: Callable[..., float] = _relative_error
    """Takes cumulon's results, the peer's, and then the inputs."""


def _normal(*shapes: tuple[int, ...], dtype: type = np.float64) -> Callable[[int], list[Any]]:
    def make(divisor: int) -> list[Any]:
        rng: Any = np.random.default_rng(0)
        return [rng.standard_normal([n // divisor for n in shape], dtype) for shape in shapes]

    return make


def _sixth_power(A: Any) -> list[Any]:
    cube = A @ A @ A
    return [cube @ cube]


def _dense_products(dtype: type, suffix: str) -> dict[str, Workload]:
    dense = partial(Workload, peer="NumPy", target=1.08)
    return {
        f"multiply{suffix}": dense(
            _normal((6144, 6144), (6144, 6144), dtype=dtype),
            lambda _, A, B: [A @ B],
            lambda A, B: [A @ B],
            chunk_edge=3072,
            flops=lambda A, _: 2 * len(A) ** 3,
        ),
        f"sixth_power{suffix}": dense(
            _normal((3072, 3072), dtype=dtype),
            lambda xp, A: [xp.linalg.matrix_power(A, 6)],
            _sixth_power,
            chunk_edge=1536,
            flops=lambda A: 3 * 2 * len(A) ** 3,
        ),
        f"range_finder{suffix}": dense(
            _normal((12288, 8192), (8192, 256), dtype=dtype),
            lambda xp, A, G: [xp.linalg.matrix_power(A @ A.T, 2) @ A @ G],
            lambda A, G: [A @ (A.T @ (A @ (A.T @ (A @ G))))],
            chunk_edge=3072,
            flops=lambda A, G: 5 * 2 * A.size * G.shape[1],
        ),
    }


def _power_iteration(xp: Any, A: Any, x: Any) -> list[Any]:
    for _ in range(200):
        x = A @ x
        x = x / xp.linalg.norm(x)
    return [x]


def _positive_definite(divisor: int) -> list[Any]:
    (A,) = _normal((5000, 5000))(divisor)
    return [A + A.T + 4 * len(A) ** 0.5 * np.eye(len(A))]


def _samples(divisor: int) -> list[Any]:
    return [np.random.default_rng(0).normal(size=(400_000 // divisor, 100))]


def _embeddings(divisor: int) -> list[Any]:
    return [np.random.default_rng(0).standard_normal((50_000 // divisor, 256), np.float32)]


def _samples_and_targets(divisor: int) -> list[Any]:
    (X,), rng = _samples(divisor), np.random.default_rng(1)
    return [X, X @ rng.normal(size=100) + 5 * rng.logistic(size=len(X))]


def _samples_and_classes(divisor: int) -> list[Any]:
    X, y = _samples_and_targets(divisor)
    return [X, (y > 0).astype(float)]


def _samples_and_centres(divisor: int) -> list[Any]:
    (X,) = _samples(divisor)
    return [X, X[:CENTRES].copy()]


def _weights(model: Any) -> list[Any]:
    return [model.coef_, model.intercept_]


def _excess_loss(found: Any, expected: Any, X: Any, y: Any) -> float:
    def loss(coef: Any, intercept: Any) -> float:
        margins = (2 * y - 1) * (X @ coef.ravel() + intercept)
        return float(np.logaddexp(0, -margins).sum() + (coef**2).sum() / 2)

    return loss(*found) / loss(*expected) - 1


def _kmeans(xp: Any, X: Any, centres: Any) -> list[Any]:
    fit = xp.algorithms.kmeans(X, CENTRES, init=centres, max_iter=LLOYD_ITERATIONS, tol=0)
    return [fit.cluster_centers, fit.labels]


def _kmeans_by_peer(X: Any, centres: Any) -> list[Any]:
    fit = KMeans(CENTRES, init=centres, max_iter=LLOYD_ITERATIONS, tol=0).fit(X)
    return [fit.cluster_centers_, fit.labels_]


def _pca(xp: Any, X: Any) -> list[Any]:
    fit = xp.algorithms.pca(X, COMPONENTS)
    return [fit.explained_variance, fit.components]


def _pca_by_peer(X: Any) -> list[Any]:
    fit = PCA(COMPONENTS).fit(X)
    return [fit.explained_variance_, fit.components_]


def _z_scores(xp: Any, X: Any) -> list[Any]:
    z = (X - X.mean(axis=0)) / X.std(axis=0)
    return [xp.exp(-(z**2)).sum()]


def random_graph(divisor: int) -> list[Any]:
    """A million vertices and ten million edges."""
    rng, n = np.random.default_rng(0), 1_000_000 // divisor
    ends = rng.integers(n, size=(2, 10 * n), dtype=np.int32)
    return [scipy.sparse.csr_array((np.ones(10 * n), tuple(ends)), (n, n))]


def _pagerank_by_hand(G: Any) -> list[Any]:
    n, outgoing = G.shape[0], G.sum(axis=1)
    dangling = np.flatnonzero(outgoing == 0)
    share = np.divide(DAMPING, outgoing, out=np.zeros(n), where=outgoing > 0)
    scores = np.full(n, 1 / n)
    for _ in range(PAGERANK_ITERATIONS):
        restart = (DAMPING * scores[dangling].sum() + 1 - DAMPING) / n
        scores = G.T @ (scores * share) + restart
    return [scores]


def _counts_and_factors(divisor: int) -> list[Any]:
    rng, rows, columns = np.random.default_rng(0), 60_000 // divisor, 20_000 // divisor
    V = scipy.sparse.random_array((rows, columns), density=0.002 * divisor, rng=rng, format="csr")
    return [V, rng.random((rows, 64)), rng.random((64, columns))]


def _gnmf(xp: Any, V: Any, W: Any, H: Any) -> list[Any]:
    for _ in range(10):
        H = H * xp.matmul(V.T, W).T / (W.T @ W @ H)
        W = W * xp.matmul(V, H.T) / (W @ (H @ H.T))
    return [W, H]


def _gnmf_by_hand(V: Any, W: Any, H: Any) -> list[Any]:
    # SciPy wants the dense side in row order, so H is kept transposed.
    W, Ht = W.copy(), H.T.copy()
    for _ in range(10):
        Ht *= (V.T @ W) / (Ht @ (W.T @ W))
        W *= (V @ Ht) / (W @ (Ht.T @ Ht))
    return [W, Ht.T]


_estimator = partial(Workload, peer="scikit-learn", chunk_edge=50_000)

WORKLOADS = {
    **_dense_products(np.float64, ""),
    **_dense_products(np.float32, "_float32"),
    "power_iteration": Workload(
        _normal((4096, 4096), (4096,)),
        _power_iteration,
        partial(_power_iteration, np),
        "NumPy",
        1.3,
        4096,
        lambda A, _: 200 * 2 * A.size,
    ),
    "solve": Workload(
        _normal((5000, 5000), (5000,)),
        lambda xp, A, b: [xp.linalg.solve(A, b)],
        lambda A, b: [np.linalg.solve(A, b)],
        "NumPy",
        1.2,
        1250,
        lambda A, _: 2 * len(A) ** 3 / 3,
    ),
    "cholesky": Workload(
        _positive_definite,
        lambda xp, A: [xp.linalg.cholesky(A)],
        lambda A: [scipy.linalg.cholesky(A, lower=True)],
        "SciPy",
        1.2,
        1250,
        lambda A: len(A) ** 3 / 3,
    ),
    "logistic_regression": _estimator(
        _samples_and_classes,
        lambda xp, X, y: list(xp.algorithms.logistic_regression(X, y)[:2]),
        lambda X, y: _weights(LogisticRegression().fit(X, y)),
        target=1.2,
        error=_excess_loss,
    ),
    "kmeans": _estimator(_samples_and_centres, _kmeans, _kmeans_by_peer, target=1.1),
    "ridge": _estimator(
        _samples_and_targets,
        lambda xp, X, y: list(xp.algorithms.ridge(X, y)[:2]),
        lambda X, y: _weights(Ridge().fit(X, y)),
        target=0.9,
    ),
    "pca": _estimator(_samples, _pca, _pca_by_peer, target=0.9),
    "nearest_neighbors_float32": _estimator(
        _embeddings,
        lambda xp, X: list(xp.algorithms.nearest_neighbors(X, NEIGHBORS)),
        lambda X: list(
            NearestNeighbors(n_neighbors=NEIGHBORS, algorithm="brute").fit(X).kneighbors()
        ),
        target=1.1,
    ),
    "z_scores": Workload(_samples, _z_scores, partial(_z_scores, np), "NumPy", 0.4, 50_000),
    "pagerank": Workload(
        random_graph,
        lambda xp, G: [xp.algorithms.pagerank(G, max_iter=PAGERANK_ITERATIONS, tol=0)[0]],
        _pagerank_by_hand,
        "SciPy",
        0.8,
        500_000,
    ),
    "gnmf": Workload(_counts_and_factors, _gnmf, _gnmf_by_hand, "SciPy", 0.6, 15_000),
}
