"""How long each job took, beside how long it was predicted to take."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from cumulon.optimizer.model.recovery import make_timetable
from cumulon.optimizer.model.syncs import Sync
from cumulon.optimizer.model.timing import time_layout
from cumulon.plans.physical.layout import Layout
from cumulon.plans.plan import SyncPeriods
from cumulon.plans.resources import ClusterSize
from cumulon.plans.time_model.splitter import Splitter
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import SECONDS_PER_HOUR


class Stopwatch:
    """Times the stages. A recovery counts towards the stage that was hit."""

    def __init__(self) -> None:
        self.job_seconds: defaultdict[int, float] = defaultdict(float)
        self.job_runs = Counter[int]()
        self.sync_seconds = 0.0
        self.last_batch: dict[int, float] | None = None
        """Each job's share of the time of the batch that ended last."""
        self._job = 0
        self._since, self._is_sync = 0.0, False
        self._flops = self._slot_seconds = 0.0
        self.last_task_seconds = 0.0

    @property
    def slot_flops_per_second(self) -> float:
        return self._flops / self._slot_seconds if self._slot_seconds else math.inf

    def count_task(self, flops: float, seconds: float) -> None:
        if flops:
            self._flops += flops
            self._slot_seconds += seconds
            self.last_task_seconds = seconds

    def switch(self, now: float, job: int = 0, is_sync: bool = False) -> None:
        if self._job:
            self.job_seconds[self._job] += now - self._since
        if self._is_sync:
            self.sync_seconds += now - self._since
        self._since, self._job, self._is_sync = now, job, is_sync
        self.job_runs.update([job] if job else [])

    def count_batch(self, now: float, runs: Counter[int], busy: Mapping[int, float]) -> None:
        """Its jobs share its time as they kept their busiest nodes busy."""
        total = sum(busy.values())
        self.last_batch = {job: seconds / total for job, seconds in busy.items() if total}
        for job, share in self.last_batch.items():
            self.job_seconds[job] += (now - self._since) * share
        self.job_runs.update(runs)


def seconds_per_run(splitter: Splitter, layout: Layout, size: ClusterSize) -> Floats:
    """What the time model predicts for one run of each job."""
    workload = time_layout(splitter, splitter.measure(layout, size), size)
    runs = [job.runs for job in layout.template.jobs]
    return SECONDS_PER_HOUR * workload.by_job(workload.full_hours) / runs


def predicted_and_actual(
    stopwatch: Stopwatch, splitter: Splitter, layout: Layout, size: ClusterSize, syncs: SyncPeriods
) -> dict[str, Any]:
    """The predictions are for a run without a hit, and for as many iterations as were run."""
    jobs, times, sync_seconds = layout.template.jobs, [], 0.0
    if jobs:
        workload = time_layout(splitter, splitter.measure(layout, size), size)
        hours = workload.by_job(workload.full_hours)
        planned = tuple(Sync(*pair) for pair in syncs.items())
        sync_hours = (
            make_timetable(workload, workload.synced([planned])).finish[0]
            - workload.full_hours.sum()
        )
        sync_seconds = float(SECONDS_PER_HOUR * sync_hours) if size.transient else 0.0
        for job, seconds in zip(jobs, (SECONDS_PER_HOUR * hours).tolist(), strict=True):
            predicted = seconds * stopwatch.job_runs[job.number] / job.runs
            times.append({"job": job.number} | _pair(predicted, stopwatch.job_seconds[job.number]))
    return {
        "profile": {"name": splitter.machine.name, "kind": splitter.machine.provenance},
        "job_times": times,
        "sync_times": _pair(sync_seconds, stopwatch.sync_seconds),
    }


def _pair(predicted_seconds: float, seconds: float) -> dict[str, float]:
    return {"predicted_seconds": round(predicted_seconds, 6), "seconds": round(seconds, 6)}
