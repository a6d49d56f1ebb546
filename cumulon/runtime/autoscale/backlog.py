"""The work that a run has left, in runs of each job."""

from typing import NamedTuple

import numpy as np

from cumulon.plans.physical.lineage import deficient_tiles
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.grid import Floats


class Backlog(NamedTuple):
    left: Floats
    """For each job, how many more times it must run. A partly done job is a fraction."""
    at_worst: Floats
    """The same if every transient node were lost now."""


def backlog_of(coordinator: Coordinator) -> Backlog:
    """Loops count at their expected iterations."""
    history, inventory = coordinator.history, coordinator.inventory
    begun = coordinator.stopwatch.job_runs + coordinator.stopwatch.skipped_runs
    run, settled = coordinator.unrolled, history.settled_jobs
    to_come = [
        max(job.runs - begun[job.number], 0) * (job.number > settled)
        for job in history.template.jobs
    ]
    left, at_worst = np.array([to_come, to_come], float)
    for runs, existing in ((left, inventory.available), (at_worst, inventory.durable)):
        for instance, missing in deficient_tiles(run, existing).items():
            if job := run.producer(instance):
                runs[job.number - 1] += missing.mean()
    return Backlog(left, at_worst)
