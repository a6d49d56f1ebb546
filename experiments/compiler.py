"""The flops of ten textbook programs: as written, as compiled, and in the best order by hand."""

from collections.abc import Callable
from typing import Any

import cumulon as cm
from experiments._support.common import experiment

Textbook = tuple[dict[str, cm.Matrix], float]
"""A program's outputs, and the flops of its best order. That is counted by hand, in the comment
beside it: 2 for a multiply-add, and 1 for an element-wise step or a term of a sum."""

m, n, k, STEPS = 200_000, 2_000, 16, 100
DENSITY = 0.001
ENTRIES = m * n * DENSITY


def randomized_svd() -> Textbook:
    A, G = cm.placeholder((m, n)), cm.placeholder((n, k))
    # Five products with k columns, from right to left.
    return {"Y": cm.linalg.matrix_power(A @ A.T, 2) @ A @ G}, 5 * 2 * m * n * k


def normal_equations() -> Textbook:
    X, y = cm.placeholder((m, n)), cm.placeholder(m)
    # One triangle of X.T @ X, its inverse, X.T @ y, and their product.
    best = m * n * (n + 1) + 8 * n**3 / 3 + 2 * m * n + 2 * n * n
    return {"w": cm.linalg.inv(X.T @ X) @ X.T @ y}, best


def leverage_scores() -> Textbook:
    X = cm.placeholder((m, n))
    # ((X @ inv(X.T @ X)) * X).sum(axis=1)
    best = m * n * (n + 1) + 8 * n**3 / 3 + 2 * m * n * n + 2 * m * n
    return {"h": cm.diag(X @ cm.linalg.inv(X.T @ X) @ X.T)}, best


def gradient_descent() -> Textbook:
    X, y = cm.placeholder((m, 100)), cm.placeholder(m)
    loop = cm.iterate(lambda w: w - 0.1 * (X.T @ X @ w - X.T @ y), cm.zeros(100), STEPS)
    # X.T @ X and X.T @ y before the loop.
    return {"w": loop.state}, m * 100 * 101 + 2 * m * 100 + STEPS * (2 * 100 * 100 + 3 * 100)


def gnmf() -> Textbook:
    V, W, H = cm.placeholder((m, n), DENSITY), cm.placeholder((m, k)), cm.placeholder((k, n))
    H = H * (W.T @ V) / (W.T @ W @ H)
    W = W * (V @ H.T) / (W @ H @ H.T)
    # For each factor: the sparse product, a k x k triangle, its product, and two steps.
    best = sum(
        2 * ENTRIES * k + size * k * (k + 1) + 2 * size * k * k + 2 * size * k for size in (m, n)
    )
    return {"W": W, "H": H}, best


def masked_loss() -> Textbook:
    R, W, H = cm.placeholder((m, n), DENSITY), cm.placeholder((m, k)), cm.placeholder((k, n))
    # A dot product, a difference, a square and a term for each rating.
    return {"loss": (((R != 0) * (R - W @ H)) ** 2).sum()}, ENTRIES * (2 * k + 3)


def centred_projection() -> Textbook:
    X, V = cm.placeholder((m, n), DENSITY), cm.placeholder((n, k))
    # The mean, X @ V, mean @ V, and their difference.
    return {"Z": (X - X.mean(axis=0)) @ V}, ENTRIES + n + 2 * ENTRIES * k + 2 * n * k + m * k


def google_matrix() -> Textbook:
    P, x = cm.placeholder((m, m), 1e-4), cm.full(m, 1 / m)
    G = 0.85 * P + 0.15 / m * cm.ones((m, m))
    for _ in range(STEPS):
        x = G @ x
    # 0.85 * (P @ x) + 0.15 / m * x.sum()
    return {"x": x}, STEPS * (2 * m * m * 1e-4 + 3 * m)


def deflation() -> Textbook:
    Q, A = cm.placeholder((m, k)), cm.placeholder((m, n))
    # A - Q @ (Q.T @ A)
    return {"B": (cm.eye(m) - Q @ Q.T) @ A}, 2 * 2 * m * n * k + m * n


def rayleigh_trace() -> Textbook:
    A, U, s = cm.placeholder((n, n)), cm.placeholder((n, k)), cm.placeholder(k)
    # ((A @ U) * U).sum(axis=0) @ s
    return {"t": cm.trace(U @ cm.diag(s) @ U.T @ A)}, 2 * n * n * k + 2 * n * k + 2 * k


PROGRAMS: list[Callable[[], Textbook]] = [
    randomized_svd,
    normal_equations,
    leverage_scores,
    gradient_descent,
    gnmf,
    masked_loss,
    centred_projection,
    google_matrix,
    deflation,
    rayleigh_trace,
]


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Count flops on placeholders. Nothing runs, so --quick changes nothing."""
    figures: dict[str, Any] = {"kind": "counted"}
    for textbook in PROGRAMS:
        outputs, best = textbook()
        compiled = cm.Program(rewrite=True, **outputs).template.flops
        figures[textbook.__name__] = {
            "written": cm.Program(rewrite=False, **outputs).template.flops,
            "compiled": compiled,
            "best": round(best),
            "ratio": round(compiled / best, 4),
        }
    return figures | {"worst_ratio": max(figures[p.__name__]["ratio"] for p in PROGRAMS)}


if __name__ == "__main__":
    main()
