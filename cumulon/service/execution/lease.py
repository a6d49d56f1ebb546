"""Some of a shared cluster's nodes, which one job has to itself."""

import threading
import time
from collections.abc import Collection

from cumulon.plans.resources import ClusterSize, Machine
from cumulon.runtime.backends.dask.base import DaskCluster
from cumulon.runtime.protocol import (
    ClusterNode,
    Command,
    Delivered,
    Event,
    NodeJoined,
    NodeLost,
    NodeNoticed,
    NodeStalled,
    remove_node_command,
)


class LeaseRevoked(Exception):
    """The queue has taken the lease back, or every node of it is gone."""


class Lease:
    """Acts as both the cluster and the session of one run. Its first node is the primary node."""

    def __init__(
        self, cluster: DaskCluster, addresses: Collection[str], machine: Machine, store_bytes: float
    ) -> None:
        self.size, self.machine = ClusterSize(1, len(addresses) - 1), machine
        self.primary_store_bytes = self.store_bytes = store_bytes
        self.revoked = threading.Event()
        self.nodes: list[ClusterNode] = []
        self.began = time.time()
        self._cluster, self._addresses = cluster, set(addresses)

    def open_session(self, run: str) -> "Lease":
        self._session = self._cluster.open_session(run)
        own = sorted(
            (n for n in self._session.nodes if n.address in self._addresses), key=lambda n: n.role
        )
        self.nodes = [node if at else node._replace(role="primary") for at, node in enumerate(own)]
        self._addresses = {node.address for node in own}
        return self

    def send(self, command: Command) -> None:
        self._session.send(command)

    def next_event(self) -> Event | Delivered:
        while self._addresses and not self.revoked.is_set():
            match event := self._session.next_event():
                case NodeJoined():
                    continue
                case NodeNoticed(node) | NodeStalled(node) if node not in self._addresses:
                    # Another job's node is removed only once every run on the cluster agrees.
                    self._session.send(remove_node_command(node))
                    continue
                case NodeLost(node):
                    self._addresses.discard(node)
            return event
        raise LeaseRevoked

    def now(self) -> float:
        return self._session.now()

    def close(self) -> None:
        self._session.close()

    def release(self, run: str, keep: int | None = None) -> None:
        self._cluster.release(run, keep)

    def kill_transient_nodes(self) -> None:
        """The queue runs no failure drills."""
