"""The work that a run has left, in runs of each job."""

from typing import NamedTuple

import numpy as np

from cumulon.plans.physical.lineage import deficient_tiles
from cumulon.plans.physical.overruns import runs_to_come
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.grid import Floats


class Backlog(NamedTuple):
    left: Floats
    """For each job, how many more times it must run. A partly done job is a fraction."""
    at_worst: Floats
    """The same if every transient node were lost now."""


def backlog_of(coordinator: Coordinator) -> Backlog:
    """Loops count at their expected iterations, or at more once they have outlasted those."""
    run, inventory = coordinator.unrolled, coordinator.inventory
    to_come = runs_to_come(coordinator.history)
    left, at_worst = np.array([to_come, to_come], float)
    for runs, existing in ((left, inventory.available), (at_worst, inventory.durable)):
        for instance, missing in deficient_tiles(run, existing).items():
            if job := run.producer(instance):
                runs[job.number - 1] += missing.mean()
    return Backlog(left, at_worst)
