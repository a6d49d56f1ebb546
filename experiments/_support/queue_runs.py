"""Real jobs through a real queue on this computer: how well their durations are predicted."""

import statistics
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.sparse import random_array, save_npz
from sqlalchemy import select

import cumulon as cm
from cumulon.service.client import Client
from cumulon.service.execution.providers import LocalProvider
from cumulon.service.server import serving
from cumulon.service.storage.tables import Attempt, Job

TRAINING_JOBS, TEST_JOBS = 30, 30


def _dense(folder: Path, rows: int, columns: int) -> cm.Matrix:
    np.save(
        path := folder / "input.npy", np.random.default_rng(0).random((rows, columns)) / columns
    )
    return cm.load(path)


def _multiply(folder: Path, size: float) -> cm.Matrix:
    A = _dense(folder, n := int(2200 * size), n)
    return A @ (A + 1)


def _range_finder(folder: Path, size: float) -> cm.Matrix:
    A = _dense(folder, n := int(3000 * size), n)
    return cm.random.normal(size=(128, n), seed=0) @ cm.linalg.matrix_power(A @ A.T, 3) @ A


def _power_iteration(folder: Path, size: float) -> cm.Matrix:
    A = _dense(folder, n := int(2500 * size), n)
    x: cm.Matrix = cm.iterate(lambda x: (y := A @ x) / cm.linalg.norm(y), cm.ones(n), 60).state
    return x


def _standardise(folder: Path, size: float) -> cm.Matrix:
    X = _dense(folder, int(150_000 * size**2), 100)
    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    return Z.T @ Z


def _sparse_products(folder: Path, size: float) -> cm.Matrix:
    n, rng = int(30_000 * size), np.random.default_rng(0)
    save_npz(path := folder / "input.npz", random_array((n, n), density=0.001, rng=rng), False)
    S = cm.load(path)
    X: cm.Matrix = cm.iterate(lambda X: S.T @ (S @ X) / 300, cm.ones((n, 32)), 4).state
    return X


KINDS: list[Callable[[Path, float], cm.Matrix]] = [
    _multiply,
    _range_finder,
    _power_iteration,
    _standardise,
    _sparse_products,
]


def prediction_errors() -> dict[str, Any]:
    """Five kinds of program at random sizes, one job at a time. Each is predicted before it runs,
    by a model that has learned from the earlier ones."""
    rng, provider, rows = np.random.default_rng(0), LocalProvider(), []
    with TemporaryDirectory() as name:
        (files := Path(name, "files")).mkdir()
        config = replace(provider.config, idle_seconds=600)
        with serving(Path(name, "data"), [str(files)], provider, config) as server:
            client = Client(server.url, Path(name, "data", "token").read_text())
            for number in range(TRAINING_JOBS + TEST_JOBS):
                kind, model = KINDS[number % len(KINDS)], server.engine.model
                program = cm.Program(Y=kind(files, rng.uniform(0.8, 1.8)))
                before = copy(model)
                done = client.wait(client.submit(program, kind.__name__, str(files / "out"))["id"])
                with server.records.sessions() as session:
                    attempt = session.scalars(select(Attempt).filter_by(job_id=done["id"])).one()
                    estimate = session.get_one(Job, done["id"]).estimates[str(attempt.nodes)]
                assert done["state"] == "done" and attempt.ended
                seconds, is_kept = (
                    attempt.ended - attempt.started,
                    done["finished"] <= done["promised_finish"],
                )
                rows.append((seconds, before.seconds(estimate), sum(estimate.values()), is_kept))
    actual, learned, raw, kept = np.array(rows[TRAINING_JOBS:]).T
    return {
        "real_job_seconds": [
            round(float(pick(actual)), 2) for pick in (min, statistics.median, max)
        ],
        "real_median_error": float(np.median(abs(learned / actual - 1))),
        "real_median_error_uncorrected": float(np.median(abs(raw / actual - 1))),
        "real_promises_kept": float(kept.mean()),
    }
