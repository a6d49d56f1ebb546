"""The five programs of the speed benchmark. cumulon and dask.array run the same code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse


class Workload(NamedTuple):
    inputs: Callable[[int], list[Any]]
    """Makes the inputs, with their sizes divided by its argument."""
    program: Callable[..., list[Any]]
    """Takes an array module, such as `cumulon`, and then the inputs."""
    by_hand: Callable[..., list[Any]]
    """In NumPy and SciPy, in the best order."""
    chunk_edge: int
    """The edge of the chunks chosen for dask.array."""


def _normal(*shapes: tuple[int, ...]) -> Callable[[int], list[Any]]:
    def make(divisor: int) -> list[Any]:
        rng = np.random.default_rng(0)
        return [rng.normal(size=[n // divisor for n in shape]) for shape in shapes]

    return make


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


def _power_iteration(xp: Any, A: Any, x: Any) -> list[Any]:
    for _ in range(200):
        x = A @ x
        x = x / xp.linalg.norm(x)
    return [x]


def _sixth_power(A: Any) -> list[Any]:
    cube = A @ A @ A
    return [cube @ cube]


WORKLOADS = {
    "multiply": Workload(
        _normal((6144, 6144), (6144, 6144)), lambda _, A, B: [A @ B], lambda A, B: [A @ B], 3072
    ),
    "sixth_power": Workload(
        _normal((3072, 3072)), lambda xp, A: [xp.linalg.matrix_power(A, 6)], _sixth_power, 1536
    ),
    "range_finder": Workload(
        _normal((12288, 8192), (8192, 256)),
        lambda xp, A, G: [xp.linalg.matrix_power(A @ A.T, 2) @ A @ G],
        lambda A, G: [A @ (A.T @ (A @ (A.T @ (A @ G))))],
        3072,
    ),
    "gnmf": Workload(_counts_and_factors, _gnmf, _gnmf_by_hand, 15_000),
    "power_iteration": Workload(
        _normal((4096, 4096), (4096,)),
        _power_iteration,
        lambda A, x: _power_iteration(np, A, x),
        4096,
    ),
}
