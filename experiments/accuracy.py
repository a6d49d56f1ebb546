"""Forecast against actual times, for ten programs that the time model was not tuned on."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cumulon as cm
from cumulon.runtime.host import local_machine
from experiments._support.common import experiment
from experiments._support.forecasts import forecast_and_run, summary
from experiments._support.input_files import InputFiles
from experiments._support.tuning_programs import TUNING

CLUSTERS = {"one_node": (1, 2), "two_nodes": (2, 1)}
"""The nodes, and the slots of each."""


def correlations(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(50_000), 1600)
    z = (X - X.mean(axis=0)) / X.std(axis=0)
    return cm.Program(correlations=z.T @ z / X.shape[0])


def lasso(files: InputFiles) -> cm.Program:
    rows = files.rows(60_000)
    X, Y = files.dense(rows, 600), files.dense(rows, 24)

    def shrink(W: cm.Matrix) -> cm.Matrix:
        moved = W - 1e-3 / rows * (X.T @ (X @ W - Y))
        return cm.sign(moved) * cm.maximum(abs(moved) - 1e-6, 0)

    return cm.Program(W=cm.iterate(shrink, cm.zeros((600, 24)), 20).state)


def attention(files: InputFiles) -> cm.Program:
    rows = files.rows(11_000)
    Q, K, V = files.dense(rows, 256), files.dense(10_000, 256), files.dense(10_000, 200)
    weights = cm.exp(Q @ K.T / 256)
    return cm.Program(mixed=weights @ V / weights.sum(axis=1)[:, None])


def newton_schulz(files: InputFiles) -> cm.Program:
    size = files.rows(2100)
    A = files.dense(size, size) / size
    return cm.Program(X=cm.iterate(lambda X: 2 * X - X @ A @ X, A.T / size, 7).state)


def gaussian_mixture(files: InputFiles) -> cm.Program:
    X = files.dense(files.rows(150_000), 100)

    def update(means: cm.Matrix) -> cm.Matrix:
        odds = cm.exp(X @ means.T / 50 - (means * means).sum(axis=1) / 100)
        shares = odds / odds.sum(axis=1)[:, None]
        return shares.T @ X / shares.sum(axis=0)[:, None]

    return cm.Program(means=cm.iterate(update, X[:48], 16).state)


def hubs(files: InputFiles) -> cm.Program:
    pages = files.rows(300_000)
    links = files.sparse(pages, pages, 20)

    def refine(scores: cm.Matrix) -> cm.Matrix:
        found = links @ (links.T @ scores)
        return found / found.sum()

    return cm.Program(scores=cm.iterate(refine, cm.ones(pages), 40).state)


def graph_convolution(files: InputFiles) -> cm.Program:
    nodes = files.rows(120_000)
    links, H = files.sparse(nodes, nodes, 15), files.dense(nodes, 96)
    for layer in range(6):
        H = cm.maximum(links @ H @ cm.random.normal(0, 0.02, (96, 96), seed=layer), 0)
    return cm.Program(pooled=H.mean(axis=0))


def portfolio_risk(files: InputFiles) -> cm.Program:
    factors, weights = files.dense(400, 1500), files.dense(1500, 100)
    shocks = cm.random.normal(size=(files.rows(60_000), 400), seed=0)
    losses = (1 - cm.exp(0.001 * (shocks @ factors))) @ weights
    return cm.Program(mean=losses.mean(axis=0), spread=losses.std(axis=0))


def kernel_ridge(files: InputFiles) -> cm.Program:
    rows = files.rows(40_000)
    X, centres, y = files.dense(rows, 80), files.dense(1800, 80), files.dense(rows)
    K = cm.tanh(X @ centres.T / 80) ** 2
    return cm.Program(w=cm.linalg.solve(K.T @ K + cm.eye(1800), K.T @ y))


def sparse_sketch(files: InputFiles) -> cm.Program:
    A = files.sparse(files.rows(150_000), 30_000, 40)
    basis = cm.random.normal(size=(30_000, 40), seed=0)
    for _ in range(7):
        basis, _ = cm.linalg.qr(A.T @ (A @ basis))
    return cm.Program(basis=basis)


HELD_OUT = (
    *(correlations, lasso, attention, newton_schulz, gaussian_mixture, hubs, graph_convolution),
    *(portfolio_risk, kernel_ridge, sparse_sketch),
)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Calibrates, plans and runs each program, and times the run from its call to its saved files.

    The programs that the model was tuned on follow, for comparison."""
    figures: dict[str, Any] = {"kind": "measured"}
    with TemporaryDirectory() as folder:
        files, out = InputFiles(Path(folder), 50 if quick else 1), Path(folder, "out")
        if quick:
            runs = forecast_and_run(TUNING[-1:], files, local_machine(1, 2**32), 1, 1, out)
            return figures | {"tuning_one_node": summary(runs)}
        for name, programs, rounds in (("held_out", HELD_OUT, 3), ("tuning", TUNING, 2)):
            for cluster, (nodes, slots) in CLUSTERS.items():
                machine = cm.calibrate(slots=slots)
                runs = forecast_and_run(programs, files, machine, nodes, rounds, out)
                figures[f"{name}_{cluster}"] = summary(runs)
    return figures


if __name__ == "__main__":
    main()
