"""Stops a run on rented nodes before its limit, in time to save what it has done."""

import shlex
import time
from contextlib import AbstractContextManager, ExitStack

from cumulon.runtime.cluster import Rented
from cumulon.runtime.durable.workdir import Workdir
from cumulon.runtime.recovery.rescue_order import tile_bytes_of
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.saving.uploads import unsaved_needed_tiles
from cumulon.tiles.errors import RunError
from cumulon.tiles.units import SECONDS_PER_HOUR

LEAST_SAVING_SECONDS = 15.0
MOST_SAVING_SHARE = 0.25
"""Of all the time that the limit allows."""
SAVING_BYTES_PER_SECOND = 10e6
"""The slowest case, in which every tile passes through a driver outside the cloud."""
BUCKET_SPEED_SHARE = 0.25
"""Of their profile's speed, for nodes that write to the bucket themselves while they compute."""


def how_to_resume(workdir: Workdir) -> str:
    return (
        f"go on with --workdir {shlex.quote(workdir.shown)} --resume, or workdir= and resume=True"
    )


class BudgetGuard:
    def __init__(
        self,
        cluster: Rented,
        workdir: AbstractContextManager[Workdir],
        stack: ExitStack,
        check_seconds: float,
        node_bytes_per_second: float = 0,
    ) -> None:
        """`workdir` is entered, on `stack`, only if the run must stop. The speed is given if the
        nodes are known to reach it."""
        self._node_bytes_per_second = BUCKET_SPEED_SHARE * node_bytes_per_second
        self._cluster, self._workdir, self._stack = cluster, workdir, stack
        self._check_seconds = check_seconds
        self._next_check = self._deadline = 0.0
        self._stop: RunError | None = None

    def observe(self, coordinator: Coordinator) -> None:
        if coordinator.done:
            return
        now = time.monotonic()
        if self._stop:
            if now >= self._deadline or not coordinator.is_checkpointing:
                raise self._stop
        elif now >= self._next_check:
            self._next_check = now + self._check_seconds
            self._save_if_near_limit(coordinator, now)

    def _save_if_near_limit(self, coordinator: Coordinator, now: float) -> None:
        limit = self._cluster.limit()
        allowed_seconds = limit.seconds_left + SECONDS_PER_HOUR * self._cluster.hours
        if limit.seconds_left > MOST_SAVING_SHARE * allowed_seconds:
            return
        run = coordinator.unrolled
        unsaved = unsaved_needed_tiles(run, coordinator.inventory).items()
        nbytes = sum(tile_bytes_of(run, instance) * tiles.sum() for instance, tiles in unsaved)
        speed = max(len(self._cluster.nodes) * self._node_bytes_per_second, SAVING_BYTES_PER_SECOND)
        if limit.seconds_left > nbytes / speed + LEAST_SAVING_SECONDS:
            return
        # The rest is for the packs that are under way.
        self._deadline = now + 0.75 * limit.seconds_left
        workdir = self._stack.enter_context(self._workdir)
        coordinator.checkpoint_soon(workdir.store)
        self._stop = RunError(
            f"stopped at {coordinator.progress:.0%} of the run, to stay within {limit.name}. "
            f"Its work is saved, as far as time allowed: {how_to_resume(workdir)}. The limit then "
            "counts anew"
        )
