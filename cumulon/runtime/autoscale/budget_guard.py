"""Stops a run on rented nodes before its limit, in time to save what it has done."""

import shlex
import time
from collections.abc import Callable

from cumulon.runtime.cluster import Rented
from cumulon.runtime.durable.workdir import Workdir
from cumulon.runtime.scheduler.checkpoints import Checkpoints
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.errors import RunError
from cumulon.tiles.units import SECONDS_PER_HOUR

LOOK_SECONDS = 1.0
ASSUMED_BYTES_PER_SECOND = 10e6
"""From the cloud to the driver."""
LEAST_SAVING_SECONDS = 15.0
MOST_SAVING_SHARE = 0.25
"""Of all the time that the limit allows."""


class BudgetGuard:
    def __init__(
        self, cluster: Rented, checkpoints: Checkpoints, workdir: Callable[[], Workdir]
    ) -> None:
        self._cluster, self._checkpoints, self._workdir = cluster, checkpoints, workdir
        self._next_look = 0.0

    def observe(self, coordinator: Coordinator) -> None:
        if coordinator.done or (now := time.monotonic()) < self._next_look:
            return
        self._next_look, limit = now + LOOK_SECONDS, self._cluster.limit()
        most_seconds = MOST_SAVING_SHARE * (
            limit.seconds_left + SECONDS_PER_HOUR * self._cluster.hours
        )
        if limit.seconds_left > most_seconds:
            return
        saving_seconds = self._checkpoints.bytes_to_save(coordinator) / ASSUMED_BYTES_PER_SECOND
        if limit.seconds_left > saving_seconds + LEAST_SAVING_SECONDS:
            return
        workdir = self._workdir()
        workdir.note(coordinator.verdicts)
        # The rest is for a tile that is under way, and for a remote work directory.
        deadline = now + 0.75 * limit.seconds_left
        self._checkpoints.save(workdir, coordinator, lambda: time.monotonic() < deadline)
        raise RunError(
            f"stopped at {coordinator.progress:.0%} of the run, to stay within {limit.name}. Its "
            "work is saved, as far as time allowed: go on with --workdir "
            f"{shlex.quote(workdir.shown)} --resume, or workdir= and resume=True. The limit then "
            "counts anew"
        )
