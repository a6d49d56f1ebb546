"""A real Dask scheduler and a worker process for each node, which only their driver can reach.

The driver and the fork server each take half a second to import Dask and the runtime. So that they
do so at the same time, this module imports neither until the server has been started.
"""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event, Lock
from typing import TYPE_CHECKING

from cumulon.plans.resources import ClusterSize, Machine
from cumulon.runtime import host
from cumulon.runtime.backends.dask.base import DaskCluster
from cumulon.runtime.backends.dask.environment import process_environment
from cumulon.runtime.backends.dask.fork_server import (
    ForkedProcess,
    ProcessSpec,
    server_for,
    umask_in,
)
from cumulon.runtime.cluster import checked_size
from cumulon.runtime.notices import NoticeSource
from cumulon.tiles.errors import RunError, TooLargeError, whole_number
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.units import format_bytes

if TYPE_CHECKING:
    from cumulon.runtime.backends.dask.session import DaskSession
    from cumulon.runtime.protocol import ClusterNode, NodeInfo

CONNECT_SECONDS = 30.0
JOIN_POLL_SECONDS = 0.1


class LocalCluster(DaskCluster):
    """A cluster whose nodes are processes of this computer.

    Its processes and temporary files go when it is closed, and however the driver ends. A script
    needs no `__main__` guard.

    Parameters
    ----------
    primary, transient : int
        How many nodes of each role to start. With no primary node, a run keeps its durable tiles
        in its work directory.
    memory_limit : float or str, optional
        Each node's memory, in bytes or as text like "2GiB". By default nodes share the computer's.
    threads : int, optional
        How many tasks each node runs at once. By default nodes share the computer's cores.
    frozen_after : float
        The seconds of silence after which a node is given up, unless waiting for it is expected
        to be cheaper.
    pace : Machine, str or path, optional
        A machine profile. Each node then has that profile's slots and is slowed to its speed.
    notices, notice_address : str, optional
        Where transient nodes learn of a coming preemption, as for `connect`.

    Examples
    --------
    >>> with cm.LocalCluster(primary=1, transient=1) as cluster:
    ...     cm.ones((2, 3)).sum(axis=1).compute(cluster)
    array([3., 3.])
    """

    _shares_files = True

    def __init__(
        self,
        primary: int = 1,
        transient: int = 0,
        *,
        memory_limit: float | str | None = None,
        threads: int | None = None,
        frozen_after: float = 10.0,
        pace: Machine | PathLike | None = None,
        notices: str | None = None,
        notice_address: str | None = None,
    ) -> None:
        super().__init__(frozen_after)
        self._notices = NoticeSource.of(notices, notice_address)
        self.size = checked_size(primary, transient)
        if self.size.nodes * host.PROCESS_BYTES > host.memory_bytes():
            raise TooLargeError(
                f"{primary:,} + {transient:,} worker processes do not fit this computer's "
                f"{format_bytes(host.memory_bytes())}; ask for fewer primary or transient nodes"
            )
        self.pace = None if pace is None else _profile(pace)
        self._share = host.node_machine(self.size, threads, memory_limit)
        self.machine = self.pace or self._share
        self.shared_cores = 0 if self.pace else host.core_count()
        self._names, self._spawning = count(), Lock()
        self._processes: list[ForkedProcess] = []
        self._workers: dict[ClusterNode, ForkedProcess] = {}
        self._paces: dict[str, Machine | None] = {}
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    @property
    def nodes(self) -> list[ClusterNode]:
        """The living nodes, each with its `role` and `pid`."""
        return [node for node, process in list(self._workers.items()) if process.is_alive]

    @property
    def primary_store_bytes(self) -> float:
        return host.store_bytes(self.size.primary, self._share)

    @property
    def store_bytes(self) -> float:
        return host.store_bytes(self.size.nodes, self._share)

    def add(
        self, primary: int = 0, transient: int = 0, *, pace: Machine | PathLike | None = None
    ) -> list[ClusterNode]:
        """Start more nodes, and wait until they have joined. Runs under way put them to work.

        Parameters
        ----------
        primary, transient : int
            How many nodes of each role to start.
        pace : Machine, str or path, optional
            Their profile, if it is not the cluster's.

        Returns
        -------
        list of ClusterNode
            The new nodes.

        Examples
        --------
        >>> with cm.LocalCluster() as cluster:
        ...     [node.role for node in cluster.add(transient=2)]
        ['transient', 'transient']
        """
        self._require_open()
        counts = whole_number("primary", primary, 0), whole_number("transient", transient, 0)
        profile = self.pace if pace is None else _profile(pace)
        try:
            added = self._join(self._spawn_workers(ClusterSize(*counts), profile))
        except (OSError, RunError):
            # Another thread may have ended the processes and removed the folder meanwhile.
            self._require_open()
            raise
        roles: list[str] = [node.role for node in self.nodes]
        self.size = ClusterSize(*map(max, self.size, map(roles.count, ClusterSize._fields)))
        return added

    def acquire(self, count: int, on_demand: bool, unwanted: Event) -> list[ClusterNode]:
        return self.add(transient=count)

    def machine_of(self, node: ClusterNode) -> Machine | None:
        facts = self.connection.membership.nodes.get(node.address)
        return self._paces[facts.name] if facts else None

    def remove(self, nodes: Iterable[ClusterNode]) -> None:
        """Kill nodes without notice, as a provider would.

        Parameters
        ----------
        nodes : iterable of ClusterNode
            Some of this cluster's `nodes`.

        Examples
        --------
        >>> with cm.LocalCluster(primary=1, transient=1) as cluster:
        ...     cluster.remove(cluster.nodes[1:])
        ...     [node.role for node in cluster.nodes]
        ['primary']
        """
        _end([self._workers[node] for node in nodes])

    def __repr__(self) -> str:
        return f"cumulon.LocalCluster(primary={self.size.primary}, transient={self.size.transient})"

    def open_session(self, run: str) -> DaskSession:
        self._require_open()
        for node in set(super().nodes) - set(self.nodes):
            self.connection.membership.end(node.address)
        return super().open_session(run)

    def kill_transient_nodes(self) -> None:
        """With no primary node, as many new ones take their place."""
        self.remove(victims := [node for node in self.nodes if node.role == "transient"])
        if not self.size.primary:
            self.add(transient=len(victims))

    def _start(self) -> None:
        server = server_for(self._environment())
        from distributed.versions import get_versions

        from cumulon.runtime.backends.dask.client import open_client
        from cumulon.runtime.backends.dask.connection import SchedulerConnection
        from cumulon.runtime.backends.dask.plugins.messages import TenantConfig
        from cumulon.runtime.backends.dask.transport.private_sockets import SCHEDULER_NUMBER, Access

        # The client reports them, and finds them cached. The server is still importing.
        get_versions()
        self.scratch_folder = Path(tempfile.mkdtemp(prefix="cumulon-"))
        self._cleanup.callback(shutil.rmtree, self.scratch_folder, ignore_errors=True)
        self._cleanup.callback(_end_all, self._processes, self._spawning)
        self._access = Access(self.scratch_folder, secrets.token_hex())
        self._numbers = count(SCHEDULER_NUMBER)
        scheduler = self._spawn(worker_name=None)
        # Its processes keep it alive from now on.
        del server
        # From here, because nodes that are added later do not wait for the fork server either.
        started = time.monotonic()
        address = scheduler.wait_for_address()
        workers = self._spawn_workers(self.size, self.pace)
        client = open_client(address, self._access, CONNECT_SECONDS, self._cleanup)
        config = TenantConfig(machine=self._share, notices=self._notices)
        self.connection = SchedulerConnection(client, config, self._frozen_seconds, is_direct=True)
        self._cleanup.callback(self.connection.close)
        # A frozen node that woke up could still write files.
        self.connection.on_loss = partial(_kill, self._workers)
        self._join(workers)
        self.boot_seconds = time.monotonic() - started

    def _environment(self) -> dict[str, str]:
        return os.environ | process_environment(self._share.memory_bytes)

    def _spawn(self, worker_name: str | None, pace: Machine | None = None) -> ForkedProcess:
        with self._spawning:
            self._require_open()
            spec = ProcessSpec(
                folder=self.scratch_folder,
                secret=self._access.secret,
                socket_number=next(self._numbers),
                worker_name=worker_name,
                slots=(pace or self._share).slots,
                environment=self._environment(),
                working_folder=Path.cwd(),
                umask=umask_in(self.scratch_folder),
                pace=pace,
            )
            process = ForkedProcess(spec)
            self._processes.append(process)
        return process

    def _spawn_workers(self, size: ClusterSize, pace: Machine | None) -> list[ForkedProcess]:
        roles = ["primary"] * size.primary + ["transient"] * size.transient
        names = [f"{role}-{next(self._names)}" for role in roles]
        self._paces.update(dict.fromkeys(names, pace))
        return [self._spawn(name, pace) for name in names]

    def _join(self, workers: list[ForkedProcess]) -> list[ClusterNode]:
        """Those that die meanwhile are left out."""
        nodes = []
        for worker in workers:
            address = worker.wait_for_address()
            with (membership := self.connection.membership).changed:
                while address not in membership.nodes and worker.is_alive:
                    self.connection.check_scheduler()
                    if membership.refusals:
                        raise RunError(
                            f"a worker of the local cluster {membership.refusals[0].fault}"
                        )
                    membership.changed.wait(JOIN_POLL_SECONDS)
                if facts := membership.nodes.get(address):
                    nodes.append(facts.node)
                    self._workers[facts.node] = worker
        return nodes


def _profile(pace: Machine | PathLike) -> Machine:
    from cumulon.optimizer.catalog.presets import find_machine

    return find_machine(pace)


def _kill(workers: dict[ClusterNode, ForkedProcess], facts: NodeInfo) -> None:
    if process := workers.get(facts.node):
        process.kill()


def _end_all(processes: list[ForkedProcess], spawning: Lock) -> None:
    with spawning:
        _end(processes)


def _end(processes: list[ForkedProcess]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait_for_exit()
