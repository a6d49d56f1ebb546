"""Packs jobs onto clusters, promises each a time, and says what to start and end.

It has no clock and no I/O, so the server and `experiments.queue` drive the same code. After
Guerriero, "Predictive approaches to cloud computing costs reduction", 2019.
"""

import math
from collections.abc import Collection, Iterator
from itertools import count
from typing import NamedTuple

from cumulon.service.scheduling.autoscaling import find_autoscaler
from cumulon.service.scheduling.bins import Bin, Request, Slot, Ticket
from cumulon.service.scheduling.config import TOP, Config
from cumulon.tiles.errors import BadValueError
from cumulon.tiles.units import format_seconds

LEAST_EFFICIENCY = 0.7
SHORT_BOOTS = 2
"""A job gets more nodes only while it takes longer than so many boots."""
LONG_BOOTS = 20
"""A longer job leaves some of its band's only cluster to the others."""
RETRY_BOOTS = 3


class Grow(NamedTuple):
    """A cluster's first request launches it, with its primary node."""

    cluster: int
    request: int
    nodes: int


class Shrink(NamedTuple):
    cluster: int
    nodes: list[str]


class Start(NamedTuple):
    cluster: int
    job: int
    nodes: list[str]


class End(NamedTuple):
    cluster: int


Action = Grow | Shrink | Start | End


class TooLate(BadValueError):
    """A deadline that cannot be promised."""


class Scheduler:
    def __init__(self, config: Config, lifetime_seconds: float = math.inf) -> None:
        """A cluster takes new jobs for the first half of its lifetime."""
        self.config, self.bins = config, dict[int, Bin]()
        self._stranded: dict[int, Ticket] = {}
        self._autoscaler = find_autoscaler(config.autoscaler)
        self._open_seconds, self._numbers = lifetime_seconds / 2, count(1)

    def submit(self, ticket: Ticket, now: float, deadline: float = math.inf) -> float:
        """Returns the promised time of its end."""
        soonest, usual = math.inf, self.usual_width(ticket)
        slack = self.config.heartbeat_seconds
        ticket.due, ticket.start = deadline - slack, math.inf
        for ticket.width in sorted(width for width in ticket.seconds if width >= usual):  # noqa: B020
            for place, launch_at in self._places(ticket, now):
                _, slots = place.sized([*place.waiting, ticket], self._autoscaler, launch_at, now)
                (slot,) = (slot for slot in slots if slot.ticket is ticket)
                if (promise := slot.end + slack) <= deadline:
                    ticket.start, ticket.end, ticket.due = slot.start, slot.end, promise
                    place.waiting.append(ticket)
                    place.launch_at, self.bins[place.number] = launch_at, place
                    return promise
                soonest = min(soonest, promise)
        raise TooLate(
            f"the deadline of {format_seconds(deadline - now)} cannot be met: the soonest "
            f"that can be promised is in {format_seconds(soonest - now)}"
        )

    def remove(self, job: int) -> None:
        """It has ended, or will never start. Those behind it move up at the next `advance`."""
        self._stranded.pop(job, None)
        for place in self.bins.values():
            place.waiting = [ticket for ticket in place.waiting if ticket.job != job]
            place.running = [ticket for ticket in place.running if ticket.job != job]

    def interrupted(self, job: int, now: float) -> None:
        """It has lost all its nodes. It goes to the front of its cluster, or to another."""
        if stranded := self._stranded.pop(job, None):
            self.readmit(stranded, now)
        for place in self.bins.values():
            for ticket in [ticket for ticket in place.running if ticket.job == job]:
                place.running.remove(ticket)
                ticket.nodes, ticket.start = [], -math.inf
                place.waiting.append(ticket)

    def arrived(self, cluster: int, request: int, nodes: list[str], now: float) -> None:
        if (place := self.bins.get(cluster)) is not None:
            place.nodes += nodes
            if len(nodes) < place.requests.pop(request).nodes:
                place.cannot_grow_until = now + RETRY_BOOTS * self.config.boot_seconds

    def heartbeat(self, cluster: int, living: Collection[str], now: float) -> None:
        if (place := self.bins.get(cluster)) is None:
            return
        place.nodes = [node for node in place.nodes if node in living]
        for ticket in place.running:
            if (left := [node for node in ticket.nodes if node in living]) != ticket.nodes:
                # At worst the survivors redo the lost nodes' share, and do the rest alone.
                share = len(left) / len(ticket.nodes)
                work = (1 - share) * (now - ticket.start) + max(ticket.end - now, 0)
                ticket.nodes, ticket.end = left, now + (work / share if left else 0)
        place.beat(now)

    def cluster_lost(self, cluster: int, now: float) -> None:
        """Its waiting jobs go to others, and its running ones once they are `interrupted`."""
        place = self.bins.pop(cluster)
        self._stranded |= {ticket.job: ticket for ticket in place.running}
        for ticket in place.waiting:
            self.readmit(ticket, now)

    def readmit(self, ticket: Ticket, now: float) -> None:
        """It keeps its promise if it can."""
        promise, ticket.nodes = ticket.due, []
        try:
            self.submit(ticket, now, promise)
        except TooLate:
            self.submit(ticket, now)
        ticket.due = promise

    def advance(self, now: float) -> list[Action]:
        """Schedules every cluster anew."""
        actions: list[Action] = []
        for place in list(self.bins.values()):
            if place.tickets:
                place.idle_since = math.inf
            elif self._is_spent(place, now):
                del self.bins[place.number]
                actions += [End(place.number)] * (place.launched is not None)
                continue
            actions += self._advance(place, now)
        return actions

    def _advance(self, place: Bin, now: float) -> Iterator[Action]:
        if place.launched is None:
            others = sum(each.launched is not None for each in self._open(place.priority, now))
            is_due = place.priority == TOP or now >= place.launch_at or place.fill() >= 1
            if is_due and others < place.band.max_clusters:
                place.launched = place.launch_at = now
        wanted, slots = place.sized(place.waiting, self._autoscaler, place.launch_at, now)
        for slot in slots:
            slot.ticket.start, slot.ticket.end = slot.start, slot.end
        if place.launched is None:
            return
        # A running job takes no new nodes.
        if wanted > place.size and place.waiting:
            request = Request(wanted - place.size, now + self.config.boot_seconds)
            place.requests[number := next(self._numbers)] = request
            yield Grow(place.number, number, request.nodes)
        spare = self._spare(place, slots)[: max(place.size - wanted, 0)]
        for ticket, nodes, start, _ in slots:
            if start <= now:
                ticket.nodes = [place.nodes[at] for at in sorted(nodes)]
                place.waiting.remove(ticket)
                place.running.append(ticket)
                yield Start(place.number, ticket.job, list(ticket.nodes))
        if spare:
            place.nodes = [node for node in place.nodes if node not in spare]
            yield Shrink(place.number, spare)

    def _spare(self, place: Bin, slots: list[Slot]) -> list[str]:
        """Newest first."""
        planned = {at for slot in slots for at in slot.nodes} | {0}
        held = {node for ticket in place.running for node in ticket.nodes}
        return [n for at, n in enumerate(place.nodes) if at not in planned and n not in held][::-1]

    def _is_spent(self, place: Bin, now: float) -> bool:
        place.idle_since = min(place.idle_since, now)
        is_reusable = place.priority != TOP and place.launched is not None
        is_reusable &= place in self._open(place.priority, now)
        return not is_reusable or now - place.idle_since >= self.config.idle_seconds

    def _open(self, priority: str, now: float) -> list[Bin]:
        return [
            place
            for place in self.bins.values()
            if place.priority == priority
            and (place.launched is None or now - place.launched < self._open_seconds)
        ]

    def _places(self, ticket: Ticket, now: float) -> Iterator[tuple[Bin, float]]:
        """Clusters with their times of launch: the usual one, then those for a tight deadline."""
        band, places = self.config.band(ticket.priority), self._open(ticket.priority, now)
        new = Bin(next(self._numbers), ticket.priority, self.config, now + band.timeout_seconds)
        if ticket.priority == TOP:
            ends = sorted(each.end for place in places for each in place.tickets)
            yield new, max([now, *ends[: max(len(ends) - band.max_clusters + 1, 0)]])
            return
        roomy = [place for place in places if not place.tickets or place.fill(ticket) <= 1]
        full = sorted((place for place in places if place not in roomy), key=Bin.fill)
        for place in roomy + [new] * (len(places) < band.max_clusters) + full:
            if place.launched is None and place.fill(ticket) < 1:
                yield place, place.launch_at
            yield place, now

    def usual_width(self, ticket: Ticket) -> int:
        """The fewest nodes on which it is short, but never so many that they mostly wait."""
        widths, seconds = sorted(ticket.seconds), ticket.seconds
        usual, config = widths[0], self.config
        is_long = seconds[widths[-1]] > LONG_BOOTS * config.boot_seconds
        if is_long and ticket.priority != TOP and config.band(ticket.priority).max_clusters == 1:
            widths = [width for width in widths if width == usual or width < config.max_nodes]
        for width in widths[1:]:
            is_short = seconds[usual] <= SHORT_BOOTS * self.config.boot_seconds
            if not is_short and seconds[widths[0]] >= LEAST_EFFICIENCY * width * seconds[width]:
                usual = width
        return usual
