"""One cluster as the scheduler sees it: the jobs packed into it, and their static schedule."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cumulon.service.scheduling.autoscaling import Autoscaler, Heartbeat, Load
from cumulon.service.scheduling.config import Config, PriorityBand
from cumulon.service.scheduling.static import SCHEDULES

OVERRUN_SHARE = 0.1
"""A job that is overdue is assumed to need this share of its planned time again."""


@dataclass(eq=False)
class QueuedJob:
    """A job as the scheduler sees it. Its tiles live on its nodes, so it keeps them to its end."""

    id: int
    priority: str
    seconds: dict[int, float]
    """The predicted duration for each number of nodes that it could run on."""
    margin: float
    """Its reservation is this many times its predicted duration."""
    node_count: int = 1
    promised_end: float = math.inf
    start: float = math.inf
    end: float = math.inf
    nodes: list[str] = field(default_factory=list)
    """Empty while it waits."""

    def node_count_within(self, nodes: int) -> int:
        return max(count for count in self.seconds if count <= min(self.node_count, nodes))

    @property
    def node_seconds(self) -> float:
        return self.node_count * self.seconds[self.node_count]


class Reservation(NamedTuple):
    job: QueuedJob
    nodes: list[int]
    """Positions in `ClusterState.nodes`. Those past its end are nodes that have yet to start."""
    start: float
    end: float


class NodeRequest(NamedTuple):
    nodes: int
    expected_at: float


@dataclass(eq=False)
class ClusterState:
    id: int
    priority: str
    config: Config
    launch_at: float
    launched: float | None = None
    waiting: list[QueuedJob] = field(default_factory=list)
    running: list[QueuedJob] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    requests: dict[int, NodeRequest] = field(default_factory=dict)
    heartbeats: deque[Heartbeat] = field(default_factory=deque)
    idle_since: float = math.inf
    cannot_grow_until: float = -math.inf

    @property
    def band(self) -> PriorityBand:
        return self.config.band(self.priority)

    @property
    def jobs(self) -> list[QueuedJob]:
        return self.running + self.waiting

    @property
    def size(self) -> int:
        """Counts the nodes that are still starting, too."""
        return len(self.nodes) + sum(request.nodes for request in self.requests.values())

    @property
    def busy(self) -> int:
        return sum(len(job.nodes) for job in self.running)

    def fill(self, *more: QueuedJob) -> float:
        """How full the cluster would be with `more` jobs, as a share of the band's limit."""
        jobs, band = [*self.jobs, *more], self.band
        by_time = band.pack_by == "seconds"
        return (sum(job.node_seconds for job in jobs) if by_time else len(jobs)) / band.limit

    def record_heartbeat(self, now: float) -> None:
        self.heartbeats.append(Heartbeat(now, len(self.nodes), self.busy))
        while self.heartbeats[0].at < now - self.config.idle_seconds:
            self.heartbeats.popleft()

    def size_and_schedule(
        self, waiting: Sequence[QueuedJob], autoscaler: Autoscaler, launch_at: float, now: float
    ) -> tuple[int, list[Reservation]]:
        """How many nodes the cluster should have for these jobs, and their reservations."""
        max_nodes = max(self.size, 1) if now < self.cannot_grow_until else self.config.max_nodes
        work = sum(job.node_seconds for job in waiting)
        wanted = int(autoscaler(Load(self.heartbeats, self.busy, work, self.band.drain_seconds)))
        if self.band.limit == 1 and self.band.pack_by == "count":
            wanted = 0
        wanted = min(max([wanted, 1, self.busy, *(job.node_count for job in waiting)]), max_nodes)
        best = self._schedule(waiting, size := max(wanted, self.size), launch_at, now)
        # Grow past the autoscaler's choice if that keeps more promises.
        max_nodes = min(max_nodes, self.busy + sum(job.node_count for job in waiting))
        while _count_late(best) and size < max_nodes:
            size = min(size + max(size // 4, 1), max_nodes)
            reservations = self._schedule(waiting, size, launch_at, now)
            if _count_late(reservations) < _count_late(best):
                wanted, best = size, reservations
        return wanted, best

    def _schedule(
        self, waiting: Sequence[QueuedJob], size: int, launch_at: float, now: float
    ) -> list[Reservation]:
        """Jobs keep their planned order, so that one that ends early delays nobody."""
        if not waiting:
            return []
        soon = now + self.config.heartbeat_seconds
        busy_until: dict[str, float] = {}
        for job in self.running:
            overrun_end = max(soon, now + OVERRUN_SHARE * (job.end - job.start))
            busy_until |= dict.fromkeys(job.nodes, job.end if job.end > soon else overrun_end)
        free_from = [busy_until.get(node, now) for node in self.nodes]
        for count, expected in self.requests.values():
            free_from += [max(expected, soon)] * count
        booted = max(launch_at, now) + max(self.config.boot_seconds, soon - now)
        free_from += [booted] * (size - len(free_from))
        schedule, reservations = SCHEDULES[self.config.schedule]([1] * size, free_from), []
        for job in sorted(waiting, key=lambda job: job.start):
            seconds = job.margin * job.seconds[node_count := job.node_count_within(size)]
            nodes, start = schedule.hold(node_count, seconds, now)
            reservations.append(Reservation(job, nodes, start, start + seconds))
        return reservations


def _count_late(reservations: list[Reservation]) -> int:
    return sum(reservation.end > reservation.job.promised_end for reservation in reservations)
