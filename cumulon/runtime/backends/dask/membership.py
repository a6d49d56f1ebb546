"""Which workers serve as a tenant's nodes. It turns the scheduler's news into the runs' events."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from cumulon.plans.resources import ClusterSize
from cumulon.runtime.backends.dask.plugins.messages import Joined, Left, News, Refused
from cumulon.runtime.protocol import (
    ClusterNode,
    Delivered,
    Event,
    NodeFacts,
    NodeJoined,
    NodeLost,
    NodeNoticed,
    Reading,
    Role,
)
from cumulon.runtime.recovery.stalls import StallWatch

Inbox = SimpleQueue[Event | Delivered]


class Membership:
    """Safe to use from several threads."""

    def __init__(
        self,
        frozen_seconds: float,
        most: ClusterSize | None,
        on_change: Callable[[NodeFacts, bool], None],
    ) -> None:
        """`on_change(facts, is_lost)` is called for each node that is lost or taken back."""
        self.nodes: dict[str, NodeFacts] = {}
        self.noticed: dict[str, float] = {}
        """The seconds of notice that each had."""
        self.refusals: list[Refused] = []
        self.largest = ClusterSize(0, 0)
        self.stalls = StallWatch(frozen_seconds)
        self.changed = threading.Condition()
        self._most, self._on_change = most, on_change
        self._spare: dict[str, NodeFacts] = {}
        self._given_up: dict[str, NodeFacts] = {}
        self._dismissed: dict[Inbox, set[str]] = {}
        """For each run under way, the nodes that it would do without."""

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
            self._let_unwanted_go()

    def dismiss(self, events: Inbox, address: str) -> None:
        with self.changed:
            if address in self.noticed or not self.stalls.is_calm(address):
                self._dismissed[events].add(address)
                self._let_unwanted_go()

    def end(self, address: str) -> None:
        """Lose a node for good, ahead of the scheduler's news."""
        self.hear(Left(address))

    def allow(self, most: ClusterSize) -> None:
        with self.changed:
            self._most = most
            self._take_spares()

    def hear(self, news: News) -> None:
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
                    self._tell(news)
                    self._let_unwanted_go()
                case Reading():
                    self._read(news)
            self._take_spares()
            self.changed.notify_all()

    def _read(self, reading: Reading) -> None:
        address = reading.node
        facts = self.nodes.get(address) or self._given_up.get(address)
        if stalled := self.stalls.note(reading, self.nodes):
            self._tell(stalled)
        elif facts and address not in self.noticed and self.stalls.is_usable(facts, self.nodes):
            for dismissed in self._dismissed.values():
                dismissed.discard(address)
            if self._given_up.pop(address, None):
                self._on_change(facts, False)
                self._spare[address] = facts

    def _let_unwanted_go(self) -> None:
        votes = list(self._dismissed.values())
        for address in set.intersection(*votes) if votes else set(self.noticed):
            if address in self.nodes and address not in self.noticed:
                self._given_up[address] = self.nodes[address]
            self._lose(address)
        self._take_spares()

    def _lose(self, address: str) -> None:
        for dismissed in self._dismissed.values():
            dismissed.discard(address)
        if lost := self.nodes.pop(address, None):
            self._tell(NodeLost(address))
            self._on_change(lost, True)

    def _take_spares(self) -> None:
        for address, facts in list(self._spare.items()):
            role = facts.node.role
            if self._most is None or self.count(role) < getattr(self._most, role):
                self.nodes[address] = self._spare.pop(address)
                most = max(self.count(role), getattr(self.largest, role))
                self.largest = self.largest._replace(**{role: most})
                self._tell(NodeJoined(facts.node))

    def _tell(self, event: Event) -> None:
        for events in self._dismissed:
            events.put(event)
