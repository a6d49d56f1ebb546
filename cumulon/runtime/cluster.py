"""What a run needs from a cluster."""

from typing import Protocol, runtime_checkable

from cumulon.optimizer.splitting import ClusterSize
from cumulon.plans.machine import Machine
from cumulon.runtime.messages import ClusterNode, Command, Delivered, Event


class Session(Protocol):
    """One run's line to the nodes."""

    @property
    def nodes(self) -> list[ClusterNode]:
        """Those alive at the start. Every later loss or arrival will be an event."""

    def send(self, command: Command) -> None: ...

    def next_event(self) -> Event | Delivered: ...

    def now(self) -> float:
        """In seconds."""

    def close(self) -> None: ...


@runtime_checkable
class Cluster(Protocol):
    @property
    def size(self) -> ClusterSize:
        """At its largest. Tilings are chosen for it, so a loss never changes a later result."""

    @property
    def machine(self) -> Machine: ...

    @property
    def primary_store_bytes(self) -> float: ...

    def open_session(self, run: str) -> Session: ...

    def release(self, run: str, keep: int | None = None) -> None:
        """End a run on every node and forget its tiles, but for the instance `keep`."""

    def kill_transient_nodes(self) -> None: ...
