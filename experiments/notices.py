"""How much recomputation a preemption notice saves."""

import statistics
import threading
import time
from typing import Any

import numpy as np

import cumulon as cm
from experiments._support.common import experiment
from tests.support.metadata_mock import MetadataMock
from tests.support.notices import (
    INGRESS_BYTES_PER_SECOND,
    NODES,
    after_job,
    chain,
    fork,
    in_random_order,
    plan_by_rows,
)


def _flops_redone(
    program: cm.Program, job: int, share: float, cluster: cm.LocalCluster, mock: MetadataMock
) -> float:
    """The notice lasts `share` of the time that copying all deficient bytes takes."""
    plan, timers = plan_by_rows(program), []

    def hit(deficient_bytes: float) -> None:
        seconds = share * deficient_bytes / INGRESS_BYTES_PER_SECOND
        if seconds:
            mock.give_notice(seconds)
        timers.append(threading.Timer(seconds, cluster.kill_transient_nodes))
        timers[0].start()
        # Here a job is shorter than a poll. Real ones are far longer, so the run must not move on.
        while (
            seconds
            and len(cluster.connection.membership.noticed) < NODES[1]
            and timers[0].is_alive()
        ):
            time.sleep(0.005)

    with after_job(job, hit):
        result = cm.run(program, cluster, plan=plan)
    timers[0].cancel()
    timers[0].join()
    mock.deadline = None
    cluster.kill_transient_nodes()
    cluster.add(transient=NODES[1])
    calm = cm.run(program, plan=plan)
    assert result.stats["hits"] and all(np.array_equal(result[name], calm[name]) for name in calm)
    return float(result.stats["flops_recomputed"])


@experiment
def main(quick: bool) -> dict[str, Any]:
    """1 + 3 worker processes with paced links. A loopback mock gives notice, and the transient
    nodes are killed when its time is up. Figures are the flops redone, as a share of those redone
    without a notice.
    """
    (machine,) = plan_by_rows(chain()).profiles
    figures: dict[str, Any] = {"kind": "paced"}
    cases = [("chain", chain(), 5), ("fork", fork(), 6)]
    shares, seeds = ((0.5,), [0]) if quick else ((0.5, 0.125), [0, 1, 2])
    with (
        MetadataMock() as mock,
        cm.LocalCluster(
            *NODES, pace=machine, notices="aws", notice_address=mock.address
        ) as cluster,
    ):
        for name, program, job in cases[:1] if quick else cases:
            none = _flops_redone(program, job, 0, cluster, mock)
            row = {"whole": _flops_redone(program, job, 1, cluster, mock) / none}
            for share in shares:
                row[f"{share:g}"] = _flops_redone(program, job, share, cluster, mock) / none
                at_random = []
                for seed in seeds:
                    with in_random_order(seed):
                        at_random.append(_flops_redone(program, job, share, cluster, mock) / none)
                row[f"{share:g} at random"] = statistics.mean(at_random)
            figures[name] = {case: round(ratio, 3) for case, ratio in row.items()}
    return figures


if __name__ == "__main__":
    main()
