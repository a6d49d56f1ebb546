"""A real Dask scheduler and a worker process for each node, which only their driver can reach."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event, Lock

from cumulon.optimizer.catalog.presets import find_machine
from cumulon.plans.resources import ClusterSize, Machine
from cumulon.runtime import host
from cumulon.runtime.backends.dask.base import DaskCluster
from cumulon.runtime.backends.dask.client import open_client
from cumulon.runtime.backends.dask.connection import SchedulerConnection
from cumulon.runtime.backends.dask.environment import process_environment
from cumulon.runtime.backends.dask.plugins.messages import TenantTerms
from cumulon.runtime.backends.dask.session import DaskSession
from cumulon.runtime.backends.dask.transport.private_sockets import SCHEDULER_NUMBER, SCHEME, Access
from cumulon.runtime.notices import NoticeSource
from cumulon.runtime.protocol import ClusterNode, NodeFacts, Role
from cumulon.tiles.errors import RunError, TooLargeError, whole_number
from cumulon.tiles.io.files import PathLike
from cumulon.tiles.units import format_bytes

CONNECT_SECONDS = 30.0
JOIN_LOOK_SECONDS = 0.1


class LocalCluster(DaskCluster):
    """Primary and transient nodes as processes of this computer.

    `threads` (slots) and `memory_limit` are for each node; by default they share the computer.
    A node that is silent for `frozen_after` seconds is given up, unless waiting for it is expected
    to be cheaper. With `pace`, a profile, each node has that profile's slots and is slowed to its
    speed. `notices` and `notice_address` are as for `connect`.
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
        self.size = ClusterSize(
            whole_number("primary", primary, 1), whole_number("transient", transient, 0)
        )
        if self.size.nodes * host.PROCESS_BYTES > host.memory_bytes():
            raise TooLargeError(
                f"{primary:,} + {transient:,} worker processes do not fit this computer's "
                f"{format_bytes(host.memory_bytes())}; ask for fewer primary or transient nodes"
            )
        self._pace = None if pace is None else find_machine(pace)
        self._share = host.node_machine(self.size, threads, memory_limit)
        self.machine = self._pace or self._share
        self._names, self._numbers, self._spawning = count(), count(SCHEDULER_NUMBER), Lock()
        self._processes: list[subprocess.Popen[str]] = []
        self._workers: dict[ClusterNode, subprocess.Popen[str]] = {}
        started = time.monotonic()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        self.boot_seconds = time.monotonic() - started

    @property
    def nodes(self) -> list[ClusterNode]:
        """The living nodes, each with its `role` and `pid`."""
        return [node for node, process in list(self._workers.items()) if process.poll() is None]

    @property
    def primary_store_bytes(self) -> float:
        return host.primary_store_bytes(self.size, self._share)

    def add(self, primary: int = 0, transient: int = 0) -> list[ClusterNode]:
        """Start more nodes, which runs under way put to work. Returns once they have joined."""
        self._require_open()
        counts = whole_number("primary", primary, 0), whole_number("transient", transient, 0)
        try:
            added = self._join(self._spawn_workers(ClusterSize(*counts)))
        except (OSError, ValueError):
            # Another thread may have closed the pipes and removed the folder meanwhile.
            self._require_open()
            raise
        roles: list[str] = [node.role for node in self.nodes]
        self.size = ClusterSize(*map(max, self.size, map(roles.count, ClusterSize._fields)))
        return added

    def acquire(self, count: int, on_demand: bool, unwanted: Event) -> list[ClusterNode]:
        return self.add(transient=count)

    def remove(self, nodes: Iterable[ClusterNode]) -> None:
        """Kill nodes without notice, as a provider would."""
        _end([self._workers[node] for node in nodes])

    def __repr__(self) -> str:
        return f"cumulon.LocalCluster(primary={self.size.primary}, transient={self.size.transient})"

    def open_session(self, run: str) -> DaskSession:
        self._require_open()
        for node in set(super().nodes) - set(self.nodes):
            self.link.roster.end(node.address)
        return super().open_session(run)

    def kill_transient_nodes(self) -> None:
        self.remove(node for node in list(self._workers) if node.role == "transient")

    def _start(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="cumulon-"))
        self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._cleanup.callback(_end_all, self._processes, self._spawning)
        self._access = Access(self._folder, secrets.token_hex())
        self._let_start(scheduler := self._spawn())
        workers = self._spawn_workers(self.size)
        address = _read_address(scheduler, self._folder)
        client = open_client(address, self._access, CONNECT_SECONDS, self._cleanup)
        self.link = SchedulerConnection(client, self._terms(), self._frozen_seconds, is_direct=True)
        self._cleanup.callback(self.link.close)
        # A frozen node that woke up could still write files.
        self.link.on_loss = partial(_kill, self._workers)
        self._join(workers)

    def _terms(self) -> TenantTerms:
        store_bytes = self._share.store_memory_bytes
        return TenantTerms(store_bytes=store_bytes, pace=self._pace, notices=self._notices)

    def _spawn(self, *arguments: str) -> subprocess.Popen[str]:
        with self._spawning:
            self._require_open()
            process = _spawn(
                self._folder, self._share.memory_bytes, str(next(self._numbers)), *arguments
            )
            self._processes.append(process)
        return process

    def _spawn_workers(self, size: ClusterSize) -> list[tuple[Role, subprocess.Popen[str]]]:
        roles: list[Role] = ["primary"] * size.primary
        roles += ["transient"] * size.transient
        slots = str(self.machine.slots)
        return [(role, self._spawn(f"{role}-{next(self._names)}", slots)) for role in roles]

    def _let_start(self, process: subprocess.Popen[str]) -> None:
        """Other users could read the secret in a command line."""
        with suppress(BrokenPipeError):
            print(self._access.secret, file=process.stdin, flush=True)

    def _join(self, workers: list[tuple[Role, subprocess.Popen[str]]]) -> list[ClusterNode]:
        for _, worker in workers:
            self._let_start(worker)
        nodes = []
        for role, worker in workers:
            address = _read_address(worker, self._folder)
            nodes.append(node := ClusterNode(address, role, self.machine.slots, worker.pid))
            self._workers[node] = worker
            with (roster := self.link.roster).changed:
                while address not in roster.nodes and worker.poll() is None:
                    self.link.check_scheduler()
                    if roster.refusals:
                        raise RunError(f"a worker of the local cluster {roster.refusals[0].fault}")
                    roster.changed.wait(JOIN_LOOK_SECONDS)
        return nodes


def _kill(workers: dict[ClusterNode, subprocess.Popen[str]], facts: NodeFacts) -> None:
    if process := workers.get(facts.node):
        process.kill()


def _spawn(folder: Path, memory_bytes: float, *arguments: str) -> subprocess.Popen[str]:
    environment = os.environ | process_environment(memory_bytes)
    environment |= {"TMPDIR": str(folder), "DASK_TEMPORARY_DIRECTORY": str(folder)}
    with (folder / "log").open("a") as log:
        return subprocess.Popen(
            # -P keeps a user's random.py or numpy.py in the working folder from being imported.
            [sys.executable, "-P", "-m", f"{__package__}.local_process", str(folder), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            text=True,
            # Ctrl-C then reaches the driver alone, which ends the others in good order.
            start_new_session=True,
        )


def _read_address(process: subprocess.Popen[str], folder: Path) -> str:
    assert process.stdout is not None
    for line in process.stdout:
        if line.startswith(f"{SCHEME}://"):
            return line.strip()
    last_lines = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
    status = process.wait()
    cause = last_lines[0] if last_lines and status > 0 else f"exit status {status}"
    raise RunError(f"a process of the local cluster ended while starting: {cause}")


def _end_all(processes: list[subprocess.Popen[str]], spawning: Lock) -> None:
    with spawning:
        _end(processes)


def _end(processes: list[subprocess.Popen[str]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        # Closes the pipes and waits.
        with suppress(BrokenPipeError), process:
            pass
