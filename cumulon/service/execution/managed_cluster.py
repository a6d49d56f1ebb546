"""A real cluster of the queue: it starts, grows, shrinks and ends in the background."""

import threading
import time
from contextlib import suppress

from cumulon.service.execution.providers import ClusterLaunch, ClusterProvider, QueueCluster
from cumulon.service.storage.records import Records
from cumulon.tiles.errors import CumulonError, RunError

RECORD_COST_SECONDS = 5.0


class ManagedCluster:
    def __init__(self, provider: ClusterProvider, records: Records, priority: str) -> None:
        self.row_id = 0
        self.dask_cluster: QueueCluster | None = None
        self._provider, self._records, self._priority = provider, records, priority
        self._launch: ClusterLaunch | None = None
        self._ending, self._launching = threading.Event(), threading.Lock()
        self._recorded_at, self._recorded_nodes = 0.0, 0

    @property
    def is_up(self) -> bool:
        with suppress(RunError):
            self.living_nodes()
            return True
        return False

    def launch(self, count: int, dollars_left: float) -> list[str]:
        """Returns the nodes, once they have joined. Raises if the launch fails."""
        with self._launching:
            if not self._ending.is_set():
                self._launch = self._provider.prepare(count, dollars_left)
            # From here on, `end` can cancel it.
            if self._launch and not self._ending.is_set():
                self.row_id = self._records.add_cluster(
                    self._priority,
                    self._launch.handle,
                    time.time(),
                    hourly_cost=count * self._provider.node_price,
                )
                self.dask_cluster = self._launch.start()
                self._launch.cost(count)
            return self.living_nodes()

    def grow(self, count: int) -> list[str]:
        """Returns the new nodes, once they have joined."""
        with self._launching:
            cluster = self.dask_cluster
        nodes: list[str] = []
        # Finish times were promised, so on-demand nodes stand in for unavailable spot nodes.
        for on_demand in (False, True):
            if cluster and len(nodes) < count and not self._ending.is_set():
                with suppress(CumulonError):
                    added = cluster.acquire(count - len(nodes), on_demand, self._ending)
                    nodes += (node.address for node in added)
        return nodes

    def shrink(self, addresses: list[str]) -> None:
        if self.dask_cluster:
            self.dask_cluster.remove(
                [node for node in self.dask_cluster.nodes if node.address in addresses]
            )

    def living_nodes(self) -> list[str]:
        """Raises if the cluster itself is gone."""
        if self.dask_cluster is None:
            return []
        self.dask_cluster.connection.check_scheduler()
        membership = self.dask_cluster.connection.membership
        return [
            node.address
            for node in self.dask_cluster.nodes
            if node.address not in membership.noticed
        ]

    def record_cost(self, now: float, requested_nodes: int) -> None:
        """Records the cost so far, and the hourly cost of all nodes, including starting ones."""
        is_due = (
            now - self._recorded_at >= RECORD_COST_SECONDS or requested_nodes > self._recorded_nodes
        )
        if self._launch and self.row_id and is_due:
            self._recorded_at, self._recorded_nodes = now, requested_nodes
            self._records.update_cluster(
                self.row_id,
                seen=now,
                cost=self._launch.cost(
                    len(self.dask_cluster.nodes) if self.dask_cluster else requested_nodes
                ),
                hourly_cost=requested_nodes * self._provider.node_price,
            )

    def end(self) -> None:
        self._ending.set()
        if self._launch and not self.dask_cluster:
            # A start that fails ends its instances too.
            with suppress(CumulonError):
                self._launch.cancel()
        with self._launching:
            nodes = len(self.dask_cluster.nodes) if self.dask_cluster else 0
            if self.dask_cluster:
                self.dask_cluster.close()
            if self._launch and self.row_id:
                cost = self._launch.cost(nodes)
                self._records.update_cluster(
                    self.row_id, seen=time.time(), cost=cost, has_ended=True
                )
