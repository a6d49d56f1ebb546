"""The paper's programs, shrunk to run on this computer, and the paced cluster that runs them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from experiments._support.timed_hits import TimedKill, over_hit_times, scaled

PACED_NODES = 2, 6


class Case(NamedTuple):
    program: Callable[[], cm.Program]
    syncs: tuple[int, ...] = ()
    tile: int | None = None
    length_ratio: float = 1
    time_ratio: float = 1
    """Both ratios compare with the paper's matrices on c1.medium."""


def dense(rows: int, columns: int, seed: int = 0) -> cm.Matrix:
    return cm.asarray(np.random.default_rng(seed).normal(0, columns**-0.5, (rows, columns)))


def small_rsvd_1(size: int, rank: int) -> cm.Program:
    A, G = dense(size, size), cm.random.normal(size=(rank, size), seed=0)
    return cm.Program(Y=G @ cm.linalg.matrix_power(A @ A.T, 5) @ A)


def multiplies(size: int, jobs: int, split: tuple[int, int, int] | None = None) -> cm.Program:
    B, A = dense(size, size), dense(size, size, seed=1)
    for _ in range(jobs):
        B = cm.matmul(B, A, split=split)
    return cm.Program(B=B, rewrite=False)


def paced_hits(case: Case, hits: int) -> dict[str, Any]:
    machine = scaled(C1_MEDIUM, case.length_ratio, case.time_ratio)
    with TimedKill(*PACED_NODES, pace=machine) as cluster:
        return over_hit_times(case.program(), cluster, machine, case.syncs, case.tile, hits)
