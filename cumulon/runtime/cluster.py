"""What a run needs from a cluster."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from cumulon.plans.resources import ClusterSize, Machine
from cumulon.tiles.errors import BadValueError, RunError, whole_number
from cumulon.tiles.io.traffic import Traffic

if TYPE_CHECKING:
    from cumulon.optimizer.policy.zones import ZoneChooser
    from cumulon.runtime.protocol import ClusterNode, Command, Delivered, Event


class SchedulerLost(RunError):
    """The cluster is gone. Another can resume the run."""


def checked_size(primary: int, transient: int) -> ClusterSize:
    size = ClusterSize(whole_number("primary", primary, 0), whole_number("transient", transient, 0))
    if not size.nodes:
        raise BadValueError("a cluster with no primary node needs at least one transient node")
    return size


class Session(Protocol):
    """One run's connection to the nodes."""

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
        """Its largest size. Tilings are chosen for it, so a loss never changes a later result."""

    @property
    def machine(self) -> Machine: ...

    @property
    def primary_store_bytes(self) -> float:
        """The memory and free disk that its primary nodes have for tiles."""

    @property
    def store_bytes(self) -> float:
        """The same for all its nodes."""

    def open_session(self, run: str) -> Session: ...

    def release(self, run: str, keep: int | None = None) -> None:
        """End a run on every node and free its tiles, except the instance `keep`."""

    def kill_transient_nodes(self) -> None: ...


@runtime_checkable
class Resizable(Protocol):
    """A cluster that starts and ends its own nodes."""

    @property
    def size(self) -> ClusterSize: ...

    @property
    def nodes(self) -> list[ClusterNode]: ...

    def acquire(self, count: int, on_demand: bool, unwanted: threading.Event) -> list[ClusterNode]:
        """Start transient nodes, and return those that have joined: fewer if no more are
        available, or once `unwanted` is set."""

    def remove(self, nodes: Iterable[ClusterNode]) -> None: ...

    def close(self) -> None:
        """End every node."""


@runtime_checkable
class Zoned(Protocol):
    """A resizable cluster whose transient nodes are in one zone at a time.

    Its `acquire` adds nodes in `zone` while any transient node that is to stay is there. Otherwise
    it asks the zones for spot nodes in the order of `zones`, and tells that of each refusal.
    """

    zones: ZoneChooser

    @property
    def zone(self) -> str: ...

    def move(
        self, count: int, zones: Sequence[str], unwanted: threading.Event
    ) -> list[ClusterNode]:
        """Ask each zone in turn for all `count` spot nodes. As soon as one gives them, end the
        transient nodes elsewhere. Returns the nodes that have joined, or none."""


@runtime_checkable
class Mixed(Protocol):
    """A cluster whose nodes may be of several types, and which knows them."""

    def machine_of(self, node: ClusterNode) -> Machine | None:
        """The profile of its type. A run asks once, when the node joins."""


@runtime_checkable
class OnOneComputer(Protocol):
    """A cluster whose nodes can use each other's idle cores."""

    shared_cores: int


@runtime_checkable
class SingleUseCluster(Protocol):
    """A cluster that may end its nodes as soon as a run has no more need of them."""

    def end_run(self) -> None: ...


@runtime_checkable
class SelfCleaning(Protocol):
    """A cluster whose nodes share a folder with the driver, which goes however the driver ends."""

    scratch_folder: Path


class Offer(NamedTuple):
    nodes: int
    price: float
    age_hours: float = 0
    """Since some zone has had nodes, or since none has. The run fills it in."""


class Limit(NamedTuple):
    seconds_left: float
    name: str


class Allowance(NamedTuple):
    """What a run may still spend, and the most nodes that it may hold."""

    cost: float
    hours: float
    spot_nodes: int
    reserve_nodes: int


@runtime_checkable
class Rented(Resizable, Protocol):
    """A provider whose nodes cost money."""

    @property
    def hours(self) -> float:
        """The time since launch."""

    @property
    def profiles(self) -> tuple[Machine, ...]:
        """Of the types that it rents, each once, the primary nodes' first."""

    def begin_run(self) -> float:
        """The hour from which a new run's deadline counts: launch, for the first run."""

    def spot_offer(self, wanted: int) -> Offer:
        """How many of so many spot nodes it could hold now, as far as it knows."""

    def allowance(self) -> Allowance: ...

    def limit(self) -> Limit:
        """The limit, of cost or of time, that the present nodes will reach first."""

    def check_store(self, workdir: str | None, is_priced: bool) -> None:
        """Refuse a work directory as the durable store, or warn of it, if the nodes cannot reach
        it. `is_priced` says that the run's plan counts on their reaching it."""

    def meter_traffic(self, traffic: Traffic) -> None:
        """Add a run's requests to the bill. Any thread may call it."""

    def meter_download(self, nbytes: float) -> None:
        """Add bytes that the driver got from the nodes or from S3."""

    def meter_crossing(self, nbytes: float) -> None:
        """Add bytes between the transient nodes and the others, which may be in another zone."""

    def meter_storage(self, nbytes: float) -> None:
        """Bill so many bytes in the bucket from now on."""

    def bill(self) -> dict[str, Any]: ...
