"""The CPU time of ALS beside a plain solver, and of regressions on shapes that suit them less."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

import cumulon as cm
from experiments._support.common import experiment

RANK, ITERATIONS, PENALTY = 32, 10, 0.1


def _compared(
    by_peer: Callable[[], Any], lazy: Callable[[], Any], loss: Callable[..., float]
) -> dict[str, float]:
    """Both give two arrays, which `loss` takes."""
    seconds, losses = [], []
    for action in (by_peer, lambda: cm.compute(*lazy()[:2])):
        started = time.process_time()
        with threadpool_limits(1):
            found = action()
        seconds.append(time.process_time() - started)
        losses.append(loss(*found))
    return {
        "peer_seconds": seconds[0],
        "cumulon_seconds": seconds[1],
        "ratio": seconds[1] / seconds[0],
        "loss_ratio": losses[1] / losses[0],
    }


def _counts(rows: int, columns: int, per_row: int) -> sparse.csr_array:
    """With a few popular columns, as words and items are."""
    shares = 1 / np.arange(5, columns + 5)
    drawn = np.random.default_rng(0).choice(columns, rows * per_row, p=shares / shares.sum())
    places = np.arange(rows).repeat(per_row), drawn
    return sparse.csr_array((np.ones(len(drawn)), places), (rows, columns))


def _solved_rows(R: sparse.csr_array, other: Any, implicit: bool) -> Any:
    found, shared = np.zeros((R.shape[0], RANK)), other.T @ other + PENALTY * np.eye(RANK)
    for row in np.flatnonzero(np.diff(R.indptr)):
        span = slice(R.indptr[row], R.indptr[row + 1])
        values, met = R.data[span], other[R.indices[span]]
        if implicit:
            found[row] = np.linalg.solve(shared + met.T * values @ met, (1 + values) @ met)
        else:
            gram = met.T @ met + PENALTY * len(values) * np.eye(RANK)
            found[row] = np.linalg.solve(gram, values @ met)
    return found


def als(users: int, items: int, implicit: bool) -> dict[str, float]:
    R, rng = _counts(users, items, 30), np.random.default_rng(1)
    rows, columns = R.nonzero()
    if not implicit:
        tastes = np.vecdot(rng.normal(size=(users, 4))[rows], rng.normal(size=(items, 4))[columns])
        R.data = np.clip(np.round(3.5 + tastes / 2 + rng.normal(size=R.nnz) / 2), 1, 5)

    def row_by_row() -> tuple[Any, Any]:
        by_item, V = R.T.tocsr(), abs(rng.normal(size=(items, RANK))) / RANK**0.5
        for _ in range(ITERATIONS):
            V = _solved_rows(by_item, _solved_rows(R, V, implicit), implicit)
        return _solved_rows(R, V, implicit), V

    def loss(U: Any, V: Any) -> float:
        scores = np.vecdot(U[rows], V[columns])
        if implicit:
            seen = (1 + R.data) @ (1 - scores) ** 2 - scores @ scores
            return float(seen + np.vdot(U.T @ U, V.T @ V) + PENALTY * np.sum(np.r_[U, V] ** 2))
        squares = (U**2).sum(axis=1)[rows] + (V**2).sum(axis=1)[columns]
        return float(((R.data - scores) ** 2 + PENALTY * squares).sum())

    options: Any = {"regularization": PENALTY, "tol": 0, "max_iter": ITERATIONS, "random_state": 0}
    return _compared(row_by_row, lambda: cm.algorithms.als(R, RANK, implicit, **options), loss)


def _noisy_scores(X: Any, columns: int) -> Any:
    rng = np.random.default_rng(1)
    scores = X @ rng.normal(size=(X.shape[1], columns))
    return 2 * (scores - scores.mean(axis=0)) / scores.std() + rng.gumbel(size=scores.shape)


def _weights(fitted: Any) -> tuple[Any, Any]:
    return fitted.coef_, fitted.intercept_


def logistic(X: Any, classes: int) -> dict[str, float]:
    y, lazy = _noisy_scores(X, classes).argmax(axis=1), cm.asarray(X)

    def loss(coef: Any, intercept: Any) -> float:
        scores = X @ coef.T + intercept
        scores = np.c_[np.zeros(len(y)), scores] if classes == 2 else scores
        losses = logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]
        return float(losses.sum() + (coef**2).sum() / 2)

    return _compared(
        lambda: _weights(LogisticRegression(max_iter=10_000).fit(X, y)),
        lambda: cm.algorithms.logistic_regression(lazy, y),
        loss,
    )


def ridge(X: Any) -> dict[str, float]:
    y, lazy = _noisy_scores(X, 1)[:, 0], cm.asarray(X)
    return _compared(
        lambda: _weights(Ridge().fit(X, y)),
        lambda: cm.algorithms.ridge(lazy, y),
        lambda coef, intercept: float(((X @ coef + intercept - y) ** 2).sum() + coef @ coef),
    )


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Each is run once in this process, and timed with its compiling. The peer of ALS is NumPy,
    which solves row by row, and both take ten iterations at rank 32. That of the regressions is
    scikit-learn, and both keep their default tolerances."""
    divisor, rng = 20 if quick else 1, np.random.default_rng(0)
    cm.compute(cm.algorithms.ridge(np.eye(3), np.ones(3)))  # Imports what a run needs.
    words = _counts(40_000 // divisor, 20_000 // divisor, 50) / 50**0.5
    tall, square, wide = (
        rng.normal(size=(rows // divisor, columns // divisor))
        for rows, columns in ((30_000, 300), (5000, 2000), (800, 10_000))
    )
    figures: dict[str, Any] = {"kind": "measured"}
    for kind in ("explicit", "implicit"):
        figures[f"{kind} als"] = als(20_000 // divisor, 4000 // divisor, kind == "implicit")
    for name, X in {"tall": tall, "square": square, "wide": wide, "sparse": words}.items():
        figures[f"{name}, two classes"], figures[f"{name}, ridge"] = logistic(X, 2), ridge(X)
        if name in ("tall", "sparse"):
            figures[f"{name}, ten classes"] = logistic(X, 10)
    return figures


if __name__ == "__main__":
    main()
