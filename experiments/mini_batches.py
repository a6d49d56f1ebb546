"""Softmax regression in mini-batches: the time to plan it, and an iteration beside NumPy's."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import cumulon as cm
from cumulon.plans.time_model.splitter import Splitter
from experiments._support.common import experiment
from experiments._support.forecasts import advise

ROWS, COLUMNS, CLASSES, SIZE, EPOCHS = 2_000_000, 100, 10, 1024, 3


def _step(W: Any, rows: Any, labels: Any) -> Any:
    odds = np.exp(rows @ W)
    errors = odds / odds.sum(axis=1, keepdims=True) - (labels[:, None] == np.arange(CLASSES))
    return W - 0.1 / SIZE * (rows.T @ errors)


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


def planned(rows: int) -> dict[str, float]:
    command = [sys.executable, "-m", "cumulon", "plan", __file__, "--set", f"rows={rows}", "--json"]
    seconds, _ = _timed(lambda: subprocess.check_output(command))
    trained, machine = program(rows), cm.calibrate(slots=1)
    advice, template = advise(trained, machine, 1), trained.template
    jobs = Splitter(template, machine).measure(advice.plan.layout(template), advice.plan.size)
    return {
        "plan_seconds": seconds,
        "forecast_ms": 1000 * jobs.seconds / _steps(rows),
        "forecast_with_a_bucket_ms": 3.6e6 * float(advice.workload.full_hours.sum()) / _steps(rows),
    }


def measured(rows: int, rounds: int, **options: Any) -> dict[str, float]:
    """In turns with NumPy on one core. `options` are those of `cm.run`."""
    X = np.random.default_rng(0).standard_normal((rows, COLUMNS))
    y, numpy_seconds, seconds = X[:, :CLASSES].argmax(axis=1), [], []
    with tempfile.TemporaryDirectory() as folder, cm.LocalCluster(1, 1, threads=1) as cluster:
        np.save(file := Path(folder, "X.npy"), X)
        for _ in range(rounds):
            with threadpool_limits(1):
                taken, expected = _timed(lambda: _in_numpy(X, y))
            numpy_seconds.append(taken)
            trained = training(cm.load(file), cm.asarray(y))
            taken, result = _timed(partial(cm.run, trained, cluster, **options))
            seconds.append(taken)
    return {
        "numpy_ms": 1000 * statistics.median(numpy_seconds) / _steps(rows),
        "cumulon_ms": 1000 * statistics.median(seconds) / _steps(rows),
        "batches": result.stats["batches"],
        "hits": result.stats["hits"],
        "error": float(abs(result["W"] - expected).max() / abs(expected).max()),
    }


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Three epochs of batches of 1,024 over 2,000,000 x 100, with ten classes. Times in
    milliseconds are for one iteration."""
    rows = 20_000 if quick else ROWS
    return {
        "kind": "measured",
        "iterations": _steps(rows),
        **planned(rows),
        "calm": measured(rows, 1 if quick else 3),
        "through_a_hit": measured(rows, 1, hit_at=0.5),
    }


if __name__ == "__main__":
    main()
