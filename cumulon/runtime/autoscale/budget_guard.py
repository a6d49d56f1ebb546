"""Stops a run on rented nodes before its limit, in time to save what it has done."""

import shlex
import time
from contextlib import AbstractContextManager

from cumulon.runtime.cluster import Reachable, Rented
from cumulon.runtime.durable.folder_store import FolderStore
from cumulon.runtime.durable.workdir import Workdir
from cumulon.runtime.scheduler import checkpoints
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.tiles.errors import RunError
from cumulon.tiles.units import SECONDS_PER_HOUR

CHECK_SECONDS = 1.0
LEAST_SAVING_SECONDS = 15.0
MOST_SAVING_SHARE = 0.25
"""Of all the time that the limit allows."""


class BudgetGuard:
    def __init__(self, cluster: Rented, run: str, workdir: AbstractContextManager[Workdir]) -> None:
        """`workdir` is entered only if the run must stop."""
        assert isinstance(cluster, Reachable)
        self._cluster, self._run, self._workdir = cluster, run, workdir
        self._next_check = 0.0

    def observe(self, coordinator: Coordinator) -> None:
        if coordinator.done or (now := time.monotonic()) < self._next_check:
            return
        self._next_check, limit = now + CHECK_SECONDS, self._cluster.limit()
        most_seconds = MOST_SAVING_SHARE * (
            limit.seconds_left + SECONDS_PER_HOUR * self._cluster.hours
        )
        if limit.seconds_left > most_seconds:
            return
        saving_seconds = checkpoints.seconds_to_save(coordinator, FolderStore.spec)
        if limit.seconds_left > saving_seconds + LEAST_SAVING_SECONDS:
            return
        # The rest is for a tile that is under way, and for a remote work directory.
        deadline = now + 0.75 * limit.seconds_left
        with self._workdir as workdir:
            checkpoints.save(
                self._cluster,
                self._run,
                workdir.store,
                coordinator,
                has_time=lambda: time.monotonic() < deadline,
            )
            raise RunError(
                f"stopped at {coordinator.progress:.0%} of the run, to stay within {limit.name}. "
                "Its work is saved, as far as time allowed: go on with --workdir "
                f"{shlex.quote(workdir.storage.shown)} --resume, or workdir= and resume=True. The "
                "limit then counts anew"
            )
