"""Softmax regression in mini-batches: the time to plan it, and an iteration beside NumPy's."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import cumulon as cm
from experiments._support.common import experiment
from experiments._support.forecasts import advise

ROWS, COLUMNS, CLASSES, SIZE, EPOCHS = 2_000_000, 100, 10, 1024, 3


def _step(W: Any, rows: Any, labels: Any) -> Any:
    odds = np.exp(rows @ W)
    errors = odds / odds.sum(axis=1, keepdims=True) - (labels[:, None] == np.arange(CLASSES))
    return W - 0.1 / SIZE * rows.T @ errors


def _steps(rows: int) -> int:
    return EPOCHS * -(-rows // SIZE)


def training(X: cm.Matrix, y: cm.Matrix) -> cm.Program:
    def step(W: cm.Matrix, i: cm.Matrix) -> Any:
        return _step(W, cm.batch(X, i, SIZE), cm.batch(y, i, SIZE))

    start = cm.zeros((COLUMNS, CLASSES))
    return cm.Program(W=cm.iterate(step, start, _steps(len(X)), counter=True).state)


def program(rows: int = ROWS) -> cm.Program:
    """For `cumulon plan`."""
    return training(cm.placeholder((rows, COLUMNS)), cm.placeholder(rows, dtype=int))


def _in_numpy(X: Any, y: Any) -> Any:
    W = np.zeros((COLUMNS, CLASSES))
    for i in range(_steps(len(X))):
        start = i * SIZE % len(X)
        wraps = start + SIZE > len(X)
        rows = np.arange(start, start + SIZE) % len(X) if wraps else slice(start, start + SIZE)
        W = _step(W, X[rows], y[rows])
    return W


def _timed(action: Callable[[], Any]) -> tuple[float, Any]:
    started, result = time.perf_counter(), action()
    return time.perf_counter() - started, result


def _job_seconds(result: cm.Result) -> float:
    return float(sum(job["seconds"] for job in result.stats["job_times"]))


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Three epochs of batches of 1,024 over 2,000,000 x 100, with ten classes."""
    rows, rounds = (20_000, 1) if quick else (ROWS, 3)
    command = [sys.executable, "-m", "cumulon", "plan", __file__, "--set", f"rows={rows}"]
    plan_seconds, _ = _timed(lambda: subprocess.check_output([*command, "--json"]))
    X = np.random.default_rng(0).standard_normal((rows, COLUMNS))
    y, machine = X[:, :CLASSES].argmax(axis=1), cm.calibrate(slots=1)
    with tempfile.TemporaryDirectory() as folder, cm.LocalCluster(1, 1, threads=1) as cluster:
        np.save(Path(folder, "X.npy"), X)
        trained = training(cm.load(Path(folder, "X.npy")), cm.asarray(y))
        turns = [(_timed(lambda: _in_numpy(X, y)), cm.run(trained, cluster)) for _ in range(rounds)]
        hit = cm.run(trained, cluster, hit_at=0.5)
    (_, expected), milliseconds = turns[0][0], 1000 / _steps(rows)
    return {
        "kind": "measured",
        "plan_seconds": plan_seconds,
        "iterations": _steps(rows),
        "numpy_ms": milliseconds * statistics.median(seconds for (seconds, _), _ in turns),
        "cumulon_ms": milliseconds * statistics.median(_job_seconds(run) for _, run in turns),
        "forecast_ms": milliseconds * 3600 * advise(trained, machine, 1).workload.full_hours.sum(),
        "batches": turns[0][1].stats["batches"],
        "hits": hit.stats["hits"],
        "error_after_hit": float(abs(hit["W"] - expected).max() / abs(expected).max()),
    }


if __name__ == "__main__":
    main()
