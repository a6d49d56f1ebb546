"""The time model against real runs with real kills: on paced nodes, and on calibrated ones."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import cumulon as cm
from cumulon.optimizer.machines import C1_MEDIUM
from experiments.common import experiment, hardware
from experiments.timed_hits import HITS, TimedKill, over_hit_times, scaled

PACED_NODES = 2, 6
Hold = Callable[[Any], cm.Matrix]


def rsvd_1(hold: Hold, size: int, rank: int) -> cm.Program:
    A, G = hold(_dense(size, size)), cm.random.normal(size=(rank, size), seed=0)
    return cm.Program(Y=G @ cm.linalg.matrix_power(A @ A.T, 5) @ A)


def multiplies(hold: Hold, size: int, split: tuple[int, int, int] | None = None) -> cm.Program:
    B, A = hold(_dense(size, size)), hold(_dense(size, size))
    for _ in range(5):
        B = cm.matmul(B, A, split=split)
    return cm.Program(B=B, rewrite=False)


def gnmf(hold: Hold, rows: int, columns: int, density: float, rank: int, iterations: int) -> cm.Program:
    rng = np.random.default_rng(0)
    V = hold(scipy.sparse.random_array((rows, columns), density=density, rng=rng, format="csr"))
    W, H = hold(rng.random((rows, rank))), hold(rng.random((rank, columns)))
    for _ in range(iterations):
        H = H * (W.T @ V) / (W.T @ W @ H)
        W = W * (V @ H.T) / (W @ H @ H.T)
    return cm.Program(W=W, H=H)


def _dense(rows: int, columns: int) -> Any:
    return np.random.default_rng(rows).normal(0, columns**-0.5, (rows, columns))


class Case(NamedTuple):
    program: Callable[[Hold], cm.Program]
    syncs: tuple[int, ...] = ()
    tile: int | None = None
    length_ratio: float = 1
    time_ratio: float = 1
    """Both against the paper's matrices on c1.medium."""


PACED = {
    "rsvd_1": Case(lambda hold: rsvd_1(hold, 1600, 32), (), 100, 64, 2500),
    "mm": Case(lambda hold: multiplies(hold, 480), (3,), 120, 64, 1500),
    "gnmf": Case(lambda hold: gnmf(hold, 16_000, 1600, 0.02, 16, 2), (), 800, 32, 60),
}
UNPACED = {
    "rsvd_1": Case(lambda hold: rsvd_1(hold, 6144, 384)),
    "mm": Case(lambda hold: multiplies(hold, 3072), (3,)),
    "gnmf": Case(lambda hold: gnmf(hold, 120_000, 40_000, 0.002, 96, 2)),
}


def paced(case: Case, hits: int) -> dict[str, Any]:
    machine = scaled(C1_MEDIUM, case.length_ratio, case.time_ratio)
    with TimedKill(*PACED_NODES, pace=machine) as cluster:
        return over_hit_times(case.program(cm.asarray), cluster, machine, case.syncs, case.tile, hits)


def unpaced(case: Case, machine: cm.Machine) -> dict[str, Any]:
    with TimedKill(1, 1, threads=machine.slots) as cluster:
        return over_hit_times(case.program(cm.asarray), cluster, machine, case.syncs)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Each program loses its transient nodes at each of 11 times, and is timed to its end."""
    if quick:
        return {"paced_mm": paced(PACED["mm"]._replace(time_ratio=9000), 1)}
    figures: dict[str, Any] = {"kind": "paced, and measured", "hardware": hardware()}
    for name, case in PACED.items():
        figures[f"paced_{name}"] = paced(case, HITS)
        print(name, figures[f"paced_{name}"], file=sys.stderr)
    machine = cm.calibrate(slots=1)
    for name, case in UNPACED.items():
        figures[f"unpaced_{name}"] = unpaced(case, machine)
        print(name, figures[f"unpaced_{name}"], file=sys.stderr)
    return figures


if __name__ == "__main__":
    main()
