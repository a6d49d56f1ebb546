"""PageRank and GNMF on real worker processes, killed and started as a real history says."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import click
import numpy as np
from scipy.sparse import random_array

import cumulon as cm
from cumulon.optimizer.catalog.presets import C1_MEDIUM
from experiments._support.common import SHARED_DATA, experiment
from experiments._support.timed_hits import scaled
from tests.support.paper import small_gnmf

HISTORY = SHARED_DATA / "availability" / "aws_p3_32node_events.csv"
NODES = 1, 6
SHARE_OF_ALONE = 0.6
"""The deadline, as a share of the time that the primary node alone would need."""
DEADLINE_HOURS = 10


def pagerank(iterations: int) -> cm.Program:
    links = random_array(
        (24_000, 24_000), density=0.002, rng=np.random.default_rng(0), format="csr"
    )
    return cm.Program(
        ranks=cm.algorithms.pagerank(cm.asarray(links), max_iter=iterations, tol=0)[0]
    )


def replayed(program: cm.Program, machine: cm.Machine, tile: int) -> dict[str, Any]:
    terms: dict[str, Any] = {
        "machine": machine,
        "market": "ec2-2014",
        "primary": NODES[0],
        "tile": tile,
    }
    alone_seconds = (
        3600 * cm.optimize(program, **terms, max_transient=1, simulations=100).baseline.hours
    )
    speed = DEADLINE_HOURS * 3600 / (SHARE_OF_ALONE * alone_seconds)
    replay = cm.Replay(HISTORY, speed=speed, deadline=timedelta(hours=DEADLINE_HOURS))
    with cm.LocalCluster(*NODES, pace=machine) as cluster, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*did not converge")
        calm = cm.run(program, cluster, tile=tile)
        result = cm.run(program, cluster, tile=tile, replay=replay)
    facts = {
        key: round(value, 2) if isinstance(value, float) else value
        for key, value in result.stats["replay"].items()
    }
    return facts | {
        "same_bits": all(np.array_equal(result[name], calm[name]) for name in calm),
        "tiles_recomputed": result.stats["tiles_recomputed"],
        "seconds": round(result.stats["seconds"], 1),
        "calm_seconds": round(calm.stats["seconds"], 1),
        "speed": round(speed),
    }


CASES: dict[str, tuple[Callable[[], cm.Program], float, int]] = {
    "pagerank": (lambda: pagerank(30), 90, 2000),
    "gnmf": (lambda: small_gnmf(16_000, 1600, 0.02, 16, 4), 120, 800),
}
"""Each with its pace, as a time ratio to c1.medium, and its tile."""


@experiment
def main(quick: bool) -> dict[str, Any]:
    """On 1 + 6 paced nodes, with a deadline that the primary node alone would miss."""
    if not HISTORY.exists():
        raise click.UsageError(f"this needs {HISTORY}")
    figures: dict[str, Any] = {"kind": "paced"}
    for name, (program, time_ratio, tile) in list(CASES.items())[: 1 if quick else None]:
        machine = replace(scaled(C1_MEDIUM, 32, time_ratio).with_slots(1), name="paced")
        figures[name] = replayed(program(), machine, tile)
    return figures


if __name__ == "__main__":
    main()
