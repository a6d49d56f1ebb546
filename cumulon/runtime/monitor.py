"""Watches a run for the people who wait for it: its timeline, and how it stands now."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from cumulon.plans.physical.overruns import runs_to_come
from cumulon.runtime.autoscale.backlog import backlog_of
from cumulon.runtime.scheduler.coordinator import Coordinator
from cumulon.runtime.scheduler.recorder import SETBACKS, Recorder
from cumulon.runtime.scheduler.timeline import Activity, NodeCount, Timeline
from cumulon.tiles.caching import cached_property
from cumulon.tiles.grid import Floats
from cumulon.tiles.units import SECONDS_PER_HOUR

LEAST_TELLING_SHARE = 0.02
"""Until so much of the work is done, the time model says more than the run's own pace."""


class Rental(Protocol):
    """The nodes of a run that pays for them, in earnest or in a replay."""

    deadline_hours: float | None
    had_earlier_run: bool
    """If so, the bill includes it."""

    @property
    def hours(self) -> float:
        """Since the command, by the clock that the nodes are billed by."""

    @property
    def speed(self) -> float:
        """How many seconds of that clock pass in a real one."""

    @property
    def reserve_nodes(self) -> int: ...

    def bill_items(self) -> dict[str, float] | None:
        """In dollars, so far. None if the nodes have no price."""


class Status(NamedTuple):
    nodes: NodeCount
    hits: int
    cost: float | None
    seconds_left: float | None
    """In real time. None if that cannot be told."""


class Monitor:
    def __init__(
        self, job_count: int, predict: Callable[[], Floats], rental: Rental | None, is_resumed: bool
    ) -> None:
        """`predict` gives the seconds for one run of each job. Only `status` calls it."""
        self.timeline, self.rental = Timeline(job_count), rental
        self._predict, self._is_resumed = predict, is_resumed
        self._speed = rental.speed if rental else 1
        self._start_up_seconds = SECONDS_PER_HOUR * rental.hours if rental else 0
        self._began: float | None = None
        self._most_done = 0.0
        self._coordinator: Coordinator | None = None

    def observe(self, coordinator: Coordinator, now: float) -> None:
        """The timeline's clock is the rental's, if there is one."""
        if coordinator is not self._coordinator:
            self._coordinator = coordinator
            self._recorder = Recorder(self.timeline, self._is_resumed)
            self._began = now if self._began is None else self._began
        assert self._began is not None
        seconds = self._start_up_seconds + (now - self._began) * self._speed
        reserve = self.rental.reserve_nodes if self.rental else 0
        self._recorder.record(coordinator, seconds, reserve)

    def stop(self) -> Coordinator:
        """Completes the timeline, even if the run did not finish. Returns its last coordinator."""
        assert self._coordinator
        self._recorder.stop(self._coordinator)
        return self._coordinator

    def status(self) -> Status:
        """This walks the run's lineage and its bill, so it is not for every event."""
        timeline, items = self.timeline, self.rental.bill_items() if self.rental else None
        return Status(
            timeline.node_counts[-1],
            sum(loss.hits for loss in timeline.losses),
            None if items is None else sum(items.values()),
            self._seconds_left(),
        )

    @cached_property
    def _job_seconds(self) -> Floats:
        return self._predict()

    def _seconds_left(self) -> float | None:
        """The work that is left by the time model, at the pace that the run has kept so far."""
        coordinator = self._coordinator
        assert coordinator
        jobs, activity = coordinator.history.template.jobs, coordinator.activity[0]
        if activity is Activity.DELIVER:
            return 0
        if not jobs or activity is Activity.WAIT:
            return None
        begun = np.array([coordinator.stopwatch.job_runs[job.number] for job in jobs])
        total = float((begun + runs_to_come(coordinator.history)) @ self._job_seconds)
        left = float(backlog_of(coordinator).left @ self._job_seconds)
        # Work that a loss has undone still tells of the pace.
        done = self._most_done = max(total - left, self._most_done)
        idle = self.timeline.busy_seconds(Activity.START, Activity.LOAD, *SETBACKS)
        worked = (self.timeline.seconds - idle) / self._speed
        if done > LEAST_TELLING_SHARE * total:
            return left * worked / done
        return left - worked if left > worked else None
