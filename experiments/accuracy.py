"""Forecast against actual times, for ten programs that the time model was not tuned on."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cumulon as cm
from cumulon.optimizer.catalog.presets import local_machine
from experiments._support.common import experiment
from experiments._support.forecasts import forecast_and_run, summary
from experiments._support.input_files import InputFiles
from experiments._support.tuning_programs import TUNING

CLUSTERS = {"one_node": (1, 2), "two_nodes": (2, 1)}
"""The nodes, and the slots of each."""


def ridge(files: InputFiles) -> cm.Program:
    rows = files.rows(44_000)
    X, y = files.dense(rows, 2000), files.dense(rows)
    return cm.Program(w=cm.linalg.solve(X.T @ X + 0.1 * cm.eye(2000), X.T @ y))


def logistic_regression(files: InputFiles) -> cm.Program:
    rows = files.rows(200_000)
    X, y = files.dense(rows, 200), files.dense(rows) > 0.5

    def descend(w: cm.Matrix) -> cm.Matrix:
        return w - 0.01 / rows * (X.T @ (1 / (1 + cm.exp(-(X @ w))) - y))

    return cm.Program(w=cm.iterate(descend, cm.zeros(200), 50).state)


def k_means(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(300_000), 64)

    def move(centres: cm.Matrix) -> cm.Matrix:
        distances = (centres * centres).sum(axis=1) - 2 * X @ centres.T
        members = (distances.argmin(axis=1)[:, None] == cm.arange(32)).astype(float)
        return members.T @ X / cm.maximum(members.sum(axis=0), 1)[:, None]

    return cm.Program(centres=cm.iterate(move, X[:32], 18).state)


def pca(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(20_000), 2500)
    centred = X - X.mean(axis=0)
    axes = cm.random.normal(size=(2500, 60), seed=0)
    for _ in range(8):
        axes, _ = cm.linalg.qr(centred.T @ (centred @ axes))
    return cm.Program(axes=axes, scores=centred @ axes)


def pagerank(files: InputFiles) -> cm.Program:
    pages = files.rows(500_000)
    links = files.sparse(pages, pages, 12)
    weights = cm.maximum(links.sum(axis=1), 1e-9)

    def surf(ranks: cm.Matrix) -> cm.Matrix:
        return 0.15 / pages + 0.85 * (links.T @ (ranks / weights))

    return cm.Program(ranks=cm.iterate(surf, cm.full(pages, 1 / pages), 100).state)


def sparse_nmf(files: InputFiles) -> cm.Program:
    rows = files.rows(80_000)
    V = files.sparse(rows, 15_000, 50)

    def update(state: tuple[cm.Matrix, cm.Matrix]) -> tuple[cm.Matrix, cm.Matrix]:
        W, H = state
        W = W * (V @ H.T) / (W @ (H @ H.T) + 1e-9)
        return W, H * (W.T @ V) / (W.T @ W @ H + 1e-9)

    W, H = cm.iterate(update, (files.dense(rows, 32), files.dense(32, 15_000)), 18).state
    return cm.Program(W=W, H=H)


def transcendental(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(14_000), 4000)
    noisy = X + 0.1 * cm.random.normal(size=X.shape, seed=0)
    signal = cm.tanh(noisy) * cm.exp(-X * X) + cm.log1p(X) * cm.sin(3 * X) + cm.sqrt(X)
    return cm.Program(means=signal.mean(axis=1))


def column_statistics(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(280_000), 500)
    z = (X - X.mean(axis=0)) / X.std(axis=0)
    return cm.Program(
        least=X.min(axis=0),
        most=X.max(axis=0),
        skew=(z * z * z).mean(axis=0),
        outliers=(abs(z) > 1.5).sum(axis=0),
    )


def covariance(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(100_000), 1200)
    centred = X - X.mean(axis=0)
    return cm.Program(covariance=centred.T @ centred / (X.shape[0] - 1))


def pairwise_distances(files: InputFiles) -> cm.Program:
    X, Y = files.dense(files.rows(38_000), 128), files.dense(12_000, 128)
    squares = (X * X).sum(axis=1)[:, None] + (Y * Y).sum(axis=1) - 2 * X @ Y.T
    return cm.Program(nearest=cm.sqrt(cm.maximum(squares, 0)).min(axis=1))


HELD_OUT = (
    *(ridge, logistic_regression, k_means, pca, pagerank, sparse_nmf, transcendental),
    *(column_statistics, covariance, pairwise_distances),
)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Calibrates, plans and runs each program, and times the run from its call to its saved files.

    The programs that the model was tuned on follow, for comparison."""
    figures: dict[str, Any] = {"kind": "measured"}
    with TemporaryDirectory() as folder:
        files, out = InputFiles(Path(folder), 50 if quick else 1), Path(folder, "out")
        if quick:
            runs = forecast_and_run(TUNING[:1], files, local_machine(1, 2**32), 1, 1, out)
            return figures | {"tuning_one_node": summary(runs)}
        for name, programs, rounds in (("held_out", HELD_OUT, 3), ("tuning", TUNING, 2)):
            for cluster, (nodes, slots) in CLUSTERS.items():
                machine = cm.calibrate(slots=slots)
                runs = forecast_and_run(programs, files, machine, nodes, rounds, out)
                figures[f"{name}_{cluster}"] = summary(runs)
    return figures


if __name__ == "__main__":
    main()
