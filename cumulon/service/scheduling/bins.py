"""One cluster as the scheduler sees it: the jobs packed into it, and their static schedule."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cumulon.service.scheduling.autoscaling import Autoscaler, Heartbeat, Load
from cumulon.service.scheduling.config import Band, Config
from cumulon.service.scheduling.static import SCHEDULES

OVERRUN_SHARE = 0.1
"""A job that is past its time is taken to need so much of it again."""


@dataclass(eq=False)
class Ticket:
    """A job's tiles live on its nodes, so its tasks are one group that holds them throughout."""

    job: int
    priority: str
    seconds: dict[int, float]
    """Expected, for each number of nodes that it could run on."""
    margin: float
    """It is given so many times as long."""
    width: int = 1
    due: float = math.inf
    """What it was promised."""
    start: float = math.inf
    end: float = math.inf
    nodes: list[str] = field(default_factory=list)
    """Empty while it waits."""

    def width_within(self, nodes: int) -> int:
        return max(width for width in self.seconds if width <= min(self.width, nodes))

    @property
    def node_seconds(self) -> float:
        return self.width * self.seconds[self.width]


class Slot(NamedTuple):
    ticket: Ticket
    nodes: list[int]
    """By their place in the cluster. Those past its present nodes are still to come."""
    start: float
    end: float


class Request(NamedTuple):
    nodes: int
    expected: float


@dataclass(eq=False)
class Bin:
    number: int
    priority: str
    config: Config
    launch_at: float
    launched: float | None = None
    waiting: list[Ticket] = field(default_factory=list)
    running: list[Ticket] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    requests: dict[int, Request] = field(default_factory=dict)
    heartbeats: deque[Heartbeat] = field(default_factory=deque)
    idle_since: float = math.inf
    cannot_grow_until: float = -math.inf

    @property
    def band(self) -> Band:
        return self.config.band(self.priority)

    @property
    def tickets(self) -> list[Ticket]:
        return self.running + self.waiting

    @property
    def size(self) -> int:
        """With the nodes that are starting."""
        return len(self.nodes) + sum(request.nodes for request in self.requests.values())

    @property
    def busy(self) -> int:
        return sum(len(ticket.nodes) for ticket in self.running)

    def fill(self, *more: Ticket) -> float:
        """As a share of the band's limit."""
        tickets, band = [*self.tickets, *more], self.band
        by_time = band.pack_by == "seconds"
        return (sum(t.node_seconds for t in tickets) if by_time else len(tickets)) / band.limit

    def beat(self, now: float) -> None:
        self.heartbeats.append(Heartbeat(now, len(self.nodes), self.busy))
        while self.heartbeats[0].at < now - self.config.idle_seconds:
            self.heartbeats.popleft()

    def sized(
        self, waiting: Sequence[Ticket], autoscaler: Autoscaler, launch_at: float, now: float
    ) -> tuple[int, list[Slot]]:
        """The nodes that it should have for these jobs, and their schedule."""
        most = max(self.size, 1) if now < self.cannot_grow_until else self.config.max_nodes
        work = sum(ticket.node_seconds for ticket in waiting)
        wanted = int(autoscaler(Load(self.heartbeats, self.busy, work, self.band.drain_seconds)))
        if self.band.limit == 1 and self.band.pack_by == "count":
            wanted = 0
        wanted = min(max([wanted, 1, self.busy, *(ticket.width for ticket in waiting)]), most)
        best = self._schedule(waiting, size := max(wanted, self.size), launch_at, now)
        most = min(most, self.busy + sum(ticket.width for ticket in waiting))
        while _late(best) and size < most:
            size = min(size + max(size // 4, 1), most)
            if _late(slots := self._schedule(waiting, size, launch_at, now)) < _late(best):
                wanted, best = size, slots
        return wanted, best

    def _schedule(
        self, waiting: Sequence[Ticket], size: int, launch_at: float, now: float
    ) -> list[Slot]:
        """In the order of their last starts, so that a job that ends early delays nobody."""
        if not waiting:
            return []
        soon = now + self.config.heartbeat_seconds
        held = {
            node: t.end if t.end > soon else max(soon, now + OVERRUN_SHARE * (t.end - t.start))
            for t in self.running
            for node in t.nodes
        }
        free_from = [held.get(node, now) for node in self.nodes]
        for count, expected in self.requests.values():
            free_from += [max(expected, soon)] * count
        booted = max(launch_at, now) + max(self.config.boot_seconds, soon - now)
        free_from += [booted] * (size - len(free_from))
        schedule, slots = SCHEDULES[self.config.schedule]([1] * size, free_from), []
        for ticket in sorted(waiting, key=lambda ticket: ticket.start):
            seconds = ticket.margin * ticket.seconds[width := ticket.width_within(size)]
            nodes, start = schedule.hold(width, seconds, now)
            slots.append(Slot(ticket, nodes, start, start + seconds))
        return slots


def _late(slots: list[Slot]) -> int:
    return sum(slot.end > slot.ticket.due for slot in slots)
