"""Tracks which workers are a cluster's nodes, and tells each run of arrivals and losses."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from cumulon.plans.resources import ClusterSize, Role
from cumulon.runtime.backends.dask.plugins.messages import Joined, Left, Refused, SchedulerEvent
from cumulon.runtime.protocol import (
    ClusterNode,
    Delivered,
    Event,
    LoadReading,
    NodeInfo,
    NodeJoined,
    NodeLost,
    NodeNoticed,
)
from cumulon.runtime.recovery.stalls import StallDetector

Inbox = SimpleQueue[Event | Delivered]


class Membership:
    """Safe to use from several threads."""

    def __init__(
        self,
        frozen_seconds: float,
        most: ClusterSize | None,
        on_change: Callable[[NodeInfo, bool], None],
    ) -> None:
        """`on_change(facts, is_lost)` is called for each node that is lost or taken back."""
        self.nodes: dict[str, NodeInfo] = {}
        self.noticed: dict[str, float] = {}
        """The nodes that have a preemption notice, with its length in seconds."""
        self.refusals: list[Refused] = []
        self.largest = ClusterSize(0, 0)
        self.stalls = StallDetector(frozen_seconds)
        self.changed = threading.Condition()
        self._max_size, self._on_change = most, on_change
        self._spare: dict[str, NodeInfo] = {}
        """Workers that wait for a place, because `most` nodes are in use."""
        self._given_up: dict[str, NodeInfo] = {}
        """Stalled workers, which are used again if they recover."""
        self._dismissed: dict[Inbox, set[str]] = {}
        """For each active run, the nodes that it no longer wants. A node goes once all agree."""

    def count(self, role: Role) -> int:
        return sum(facts.node.role == role for facts in list(self.nodes.values()))

    def listen(self, events: Inbox) -> list[ClusterNode]:
        """Return the nodes to begin with, and put every later change in `events`."""
        with self.changed:
            self._dismissed[events] = set(self.noticed)
            return [facts.node for at, facts in self.nodes.items() if at not in self.noticed]

    def stop_listening(self, events: Inbox) -> None:
        with self.changed:
            del self._dismissed[events]
            self._remove_unwanted()

    def dismiss(self, events: Inbox, address: str) -> None:
        """One run votes to go on without a node that is stalled or has a notice."""
        with self.changed:
            if address in self.noticed or not self.stalls.is_calm(address):
                self._dismissed[events].add(address)
                self._remove_unwanted()

    def end(self, address: str) -> None:
        """Count a node as lost for good, before the scheduler reports it."""
        self.hear(Left(address))

    def allow(self, most: ClusterSize) -> None:
        """Change how many nodes of each role may be used."""
        with self.changed:
            self._max_size = most
            self._admit_spares()

    def hear(self, news: SchedulerEvent) -> None:
        with self.changed:
            match news:
                case Joined(facts):
                    self._spare[facts.node.address] = facts
                case Refused():
                    self.refusals.append(news)
                case Left(address):
                    self._lose(address)
                    self._spare.pop(address, None)
                    self._given_up.pop(address, None)
                    self.noticed.pop(address, None)
                    self.stalls.forget(address)
                case NodeNoticed(address, seconds):
                    self.noticed[address] = seconds
                    self._given_up.pop(address, None)
                    if spare := self._spare.pop(address, None):
                        self._on_change(spare, True)
                    self._broadcast(news)
                    self._remove_unwanted()
                case LoadReading():
                    self._on_load_reading(news)
            self._admit_spares()
            self.changed.notify_all()

    def _on_load_reading(self, reading: LoadReading) -> None:
        address = reading.node
        facts = self.nodes.get(address) or self._given_up.get(address)
        if stalled := self.stalls.note(reading, self.nodes):
            self._broadcast(stalled)
        elif facts and address not in self.noticed and self.stalls.is_usable(facts, self.nodes):
            for dismissed in self._dismissed.values():
                dismissed.discard(address)
            if self._given_up.pop(address, None):
                self._on_change(facts, False)
                self._spare[address] = facts

    def _remove_unwanted(self) -> None:
        votes = list(self._dismissed.values())
        for address in set.intersection(*votes) if votes else set(self.noticed):
            if address in self.nodes and address not in self.noticed:
                self._given_up[address] = self.nodes[address]
            self._lose(address)
        self._admit_spares()

    def _lose(self, address: str) -> None:
        for dismissed in self._dismissed.values():
            dismissed.discard(address)
        if lost := self.nodes.pop(address, None):
            self._broadcast(NodeLost(address))
            self._on_change(lost, True)

    def _admit_spares(self) -> None:
        for address, facts in list(self._spare.items()):
            role = facts.node.role
            if self._max_size is None or self.count(role) < getattr(self._max_size, role):
                self.nodes[address] = self._spare.pop(address)
                most = max(self.count(role), getattr(self.largest, role))
                self.largest = self.largest._replace(**{role: most})
                self._broadcast(NodeJoined(facts.node))

    def _broadcast(self, event: Event) -> None:
        for events in self._dismissed:
            events.put(event)
