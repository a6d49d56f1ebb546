"""A real cluster of the queue: it starts, grows, shrinks and ends in the background."""

import threading
import time
from contextlib import suppress

from cumulon.service.records import Records
from cumulon.service.sources import Launch, Provided, Source
from cumulon.tiles.errors import CumulonError, RunError

NOTE_SECONDS = 5.0


class Host:
    def __init__(self, source: Source, records: Records, priority: str) -> None:
        self.number = 0
        self.cluster: Provided | None = None
        self._source, self._records, self._priority = source, records, priority
        self._launch: Launch | None = None
        self._ending, self._launching = threading.Event(), threading.Lock()
        self._noted = 0.0

    @property
    def is_up(self) -> bool:
        with suppress(RunError):
            self.living()
            return True
        return False

    def grow(self, count: int, launches: bool) -> list[str]:
        """Returns the new nodes, once they have joined. Raises if the cluster cannot be had."""
        with self._launching:
            if launches and not self._ending.is_set():
                self._launch = self._source.prepare(count)
                self.number = self._records.add_cluster(
                    self._priority, self._launch.handle, time.time()
                )
                self.cluster = self._launch.start()
                self._launch.cost(count)
                return self.living()
        nodes: list[str] = []
        # A promise was made, so spot nodes that are not to be had are rented on demand.
        for on_demand in (False, True):
            if self.cluster and len(nodes) < count and not self._ending.is_set():
                with suppress(CumulonError):
                    added = self.cluster.acquire(count - len(nodes), on_demand, self._ending)
                    nodes += (node.address for node in added)
        return nodes

    def shrink(self, names: list[str]) -> None:
        if self.cluster:
            self.cluster.remove([node for node in self.cluster.nodes if node.address in names])

    def living(self) -> list[str]:
        """Raises if the cluster itself is gone."""
        if self.cluster is None:
            return []
        self.cluster.link.check_scheduler()
        roster = self.cluster.link.roster
        return [node.address for node in self.cluster.nodes if node.address not in roster.noticed]

    def note(self, now: float) -> None:
        """Its cost so far."""
        if self._launch and self.cluster and now - self._noted >= NOTE_SECONDS:
            self._noted, cost = now, self._launch.cost(len(self.cluster.nodes))
            self._records.note_cluster(self.number, seen=now, cost=cost)

    def end(self) -> None:
        self._ending.set()
        with self._launching:
            nodes = len(self.cluster.nodes) if self.cluster else 0
            if self.cluster:
                self.cluster.close()
            if self._launch and self.number:
                cost = self._launch.cost(nodes)
                self._records.note_cluster(self.number, seen=time.time(), cost=cost, has_ended=True)
