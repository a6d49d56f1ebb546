"""The time model against real runs with real kills: on paced nodes, and on calibrated ones."""

from typing import Any

import cumulon as cm
from experiments._support.bucket_runs import BUCKET_CASES, forecast_and_run
from experiments._support.common import experiment
from experiments._support.paced import Case, multiplies, paced_hits, small_rsvd_1
from experiments._support.timed_hits import HITS, TimedKill, over_hit_times
from tests.support.paper import small_gnmf

PACED = {
    "rsvd_1": Case(lambda: small_rsvd_1(1600, 32), (), 100, 64, 1800),
    "gnmf": Case(lambda: small_gnmf(16_000, 1600, 0.02, 16, 2), (), 800, 32, 60),
}
"""The paced chain of multiplies is in `figure_10`."""
UNPACED_HITS = 7
UNPACED = {
    "rsvd_1": Case(lambda: small_rsvd_1(6144, 384)),
    "mm": Case(lambda: multiplies(3072, 5), (3,)),
    "gnmf": Case(lambda: small_gnmf(120_000, 40_000, 0.002, 96, 2)),
}


def unpaced_hits(case: Case, machine: cm.Machine, hits: int) -> dict[str, Any]:
    with TimedKill(1, 1, threads=machine.slots) as cluster:
        return over_hit_times(case.program(), cluster, machine, case.syncs, hits=hits)


@experiment
def main(quick: bool) -> dict[str, Any]:
    """Each program loses its transient nodes at each of several times, and is timed to its end.

    Three more run from a bucket to a bucket with no primary node. Their figures are pairs of the
    predicted and the actual."""
    figures: dict[str, Any] = {"kind": "paced, and measured"}
    if quick:
        return figures | {"paced_gnmf": paced_hits(PACED["gnmf"]._replace(time_ratio=240), 1)}
    figures |= {f"paced_{name}": paced_hits(case, HITS) for name, case in PACED.items()}
    figures |= {f"bucket_{name}": forecast_and_run(case) for name, case in BUCKET_CASES.items()}
    for name, case in UNPACED.items():
        # A shared computer's speed drifts, so each program gets a fresh profile.
        figures[f"unpaced_{name}"] = unpaced_hits(case, cm.calibrate(slots=1), UNPACED_HITS)
    return figures


if __name__ == "__main__":
    main()
