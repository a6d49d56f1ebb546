"""Predicted against actual total time, for runs that lose their transient nodes at set times."""

import threading
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import eye_array

import cumulon as cm
from cumulon.optimizer.model.recovery import hours_left, make_timetable
from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.model.timing import build_workload
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.runtime.backends.dask.session import DaskSession
from cumulon.runtime.protocol import Batch, Command, Compute

HITS = 11
LEAST_TASK_SECONDS = 0.04
"""The measured time to start a wave of tasks on eight processes and two cores."""


class TimedKill(cm.LocalCluster):
    """Kills its transient nodes `kill_after` seconds into a run's first job."""

    kill_after: float | None = None
    timer: threading.Timer | None = None

    def open_session(self, run: str) -> DaskSession:
        session = super().open_session(run)
        send = session.send

        def send_and_arm(command: Command) -> None:
            if self.kill_after is not None and isinstance(command.work, Compute | Batch):
                self.timer = threading.Timer(self.kill_after, self.kill_transient_nodes)
                self.kill_after = None
                self.timer.start()
            send(command)

        session.send = send_and_arm  # type: ignore[method-assign]
        return session

    def restore(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer.join()
        self.add(transient=self.size.nodes - len(self.nodes))


def total_seconds(stats: dict[str, Any]) -> float:
    """From the first job to the end of the closing sync, as the optimizer counts."""
    return float(sum(each["seconds"] for each in [*stats["job_times"], stats["sync_times"]]))


def scaled(machine: cm.Machine, length_ratio: float, time_ratio: float) -> cm.Machine:
    """Matrices whose edges are `length_ratio` times shorter take `time_ratio` times less time."""
    faster, area = machine.slowed(1 / time_ratio), length_ratio**2
    rates = ("elements", "store_bytes", "network_bytes", "egress_bytes", "ingress_bytes")
    slower: dict[str, Any] = {
        f"{n}_per_second": getattr(faster, f"{n}_per_second") / area for n in rates
    }
    return replace(
        faster,
        **slower,
        task_seconds=max(faster.task_seconds, LEAST_TASK_SECONDS),
        flops_per_second=faster.flops_per_second / length_ratio**3,
        sparse_flops_per_second=2 * faster.elements_per_second / length_ratio**3,
    )


def _warm_up(cluster: cm.LocalCluster) -> None:
    slots = sum(node.slots for node in cluster.nodes)
    X = cm.random.normal(size=(slots, 1), seed=0) * cm.asarray(eye_array(slots, format="csr"))
    cm.run(cm.Program(Y=cm.matmul(X, X, split=(slots, 1, 1))), cluster, tile=1)


def over_hit_times(
    program: cm.Program,
    cluster: TimedKill,
    machine: cm.Machine,
    syncs: tuple[int, ...] = (),
    tile: int | None = None,
    hits: int = HITS,
) -> dict[str, Any]:
    """The hits are spread evenly over the run as predicted."""
    size = ClusterSize(*cluster.size)
    workload = build_workload(Splitter(program.template, machine), size, tile)
    plan = cm.Plan.of(workload.layout, machine.name, size, None, dict.fromkeys(syncs, 1))
    timetable = make_timetable(workload, workload.synced([tuple(map(Sync, syncs))]))
    hit_hours = timetable.finish * (np.arange(hits) + 0.5) / hits
    predicted = 3600 * (hit_hours + hours_left(workload, timetable, np.zeros(hits, int), hit_hours))
    without_hit, actual = list[float](), []
    for seconds in 3600 * hit_hours:
        # New workers are slow until they have their code and memory. A long run would not notice.
        if not without_hit or cluster.machine is not machine:
            without_hit.append(total_seconds(cm.run(program, cluster, plan=plan).stats))
        else:
            _warm_up(cluster)
        cluster.kill_after = seconds
        actual.append(total_seconds(cm.run(program, cluster, plan=plan).stats))
        cluster.restore()
    errors = predicted / actual - 1
    return {
        "mean_error": round(float(abs(errors).mean()), 4),
        "mean_signed_error": round(float(errors.mean()), 4),
        "largest_error": round(float(abs(errors).max()), 4),
        "calm_seconds": {
            "predicted": round(3600 * timetable.finish.item(), 2),
            "actual": np.round(without_hit, 2).tolist(),
        },
        "hit_seconds": (3600 * hit_hours).round(2).tolist(),
        "predicted_seconds": predicted.round(2).tolist(),
        "actual_seconds": np.round(actual, 2).tolist(),
    }
