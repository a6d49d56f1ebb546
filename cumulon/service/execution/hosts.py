"""A real cluster of the queue: it starts, grows, shrinks and ends in the background."""

import threading
import time
from contextlib import suppress

from cumulon.service.execution.cluster_sources import Launch, Provided, Source
from cumulon.service.storage.records import Records
from cumulon.tiles.errors import CumulonError, RunError

NOTE_SECONDS = 5.0


class Host:
    def __init__(self, source: Source, records: Records, priority: str) -> None:
        self.number = 0
        self.cluster: Provided | None = None
        self._source, self._records, self._priority = source, records, priority
        self._launch: Launch | None = None
        self._ending, self._launching = threading.Event(), threading.Lock()
        self._noted, self._noted_nodes = 0.0, 0

    @property
    def is_up(self) -> bool:
        with suppress(RunError):
            self.living()
            return True
        return False

    def launch(self, count: int, dollars_left: float) -> list[str]:
        """Returns the nodes, once they have joined. Raises if the cluster cannot be had."""
        with self._launching:
            if not self._ending.is_set():
                self._launch = self._source.prepare(count, dollars_left)
            # From here on, `end` can call it off.
            if self._launch and not self._ending.is_set():
                self.number = self._records.add_cluster(
                    self._priority,
                    self._launch.handle,
                    time.time(),
                    hourly_cost=count * self._source.node_price,
                )
                self.cluster = self._launch.start()
                self._launch.cost(count)
            return self.living()

    def grow(self, count: int) -> list[str]:
        """Returns the new nodes, once they have joined."""
        with self._launching:
            cluster = self.cluster
        nodes: list[str] = []
        # A promise was made, so spot nodes that are not to be had are rented on demand.
        for on_demand in (False, True):
            if cluster and len(nodes) < count and not self._ending.is_set():
                with suppress(CumulonError):
                    added = cluster.acquire(count - len(nodes), on_demand, self._ending)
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

    def note(self, now: float, ordered_nodes: int) -> None:
        """Its cost so far, and what it will cost with the nodes that it has and awaits."""
        is_due = now - self._noted >= NOTE_SECONDS or ordered_nodes > self._noted_nodes
        if self._launch and self.number and is_due:
            self._noted, self._noted_nodes = now, ordered_nodes
            self._records.note_cluster(
                self.number,
                seen=now,
                cost=self._launch.cost(len(self.cluster.nodes) if self.cluster else ordered_nodes),
                hourly_cost=ordered_nodes * self._source.node_price,
            )

    def end(self) -> None:
        self._ending.set()
        if self._launch and not self.cluster:
            # A start that fails ends its instances too.
            with suppress(CumulonError):
                self._launch.call_off()
        with self._launching:
            nodes = len(self.cluster.nodes) if self.cluster else 0
            if self.cluster:
                self.cluster.close()
            if self._launch and self.number:
                cost = self._launch.cost(nodes)
                self._records.note_cluster(self.number, seen=time.time(), cost=cost, has_ended=True)
